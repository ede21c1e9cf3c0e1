"""Turns losses into findings with fixes. `prompts.py` serves every cache, and each kind of cache adds an advisor."""
