"""Replays a log on the block pool and says what happened."""
