"""The options, and the choice of cache that follows from them and from the log."""
