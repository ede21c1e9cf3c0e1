"""Request logs, read into one request type."""
