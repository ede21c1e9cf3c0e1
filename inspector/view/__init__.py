"""A cache's state as its events describe it, with its history and search. The dashboard draws it."""
