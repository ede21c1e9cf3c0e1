"""Replays a log, and works out its findings, fixes, cache sizes and cost. `run.py` is the way in."""
