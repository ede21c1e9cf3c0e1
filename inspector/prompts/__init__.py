"""Requests to tokens, as a server does it: chat templates and the tokenizer."""
