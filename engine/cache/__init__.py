"""The prefix caches. `protocol.py` says what each can do, and `kinds.py` lists them. No torch."""
