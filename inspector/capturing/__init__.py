"""`inspector.capture()`: collects the model calls of this process, for a test."""
