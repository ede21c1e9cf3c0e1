"""The embedded engine behind an OpenAI-compatible API."""
