"""What a cache does with each request. `protocol.py` has what all caches share."""
