"""A pass-through in front of any OpenAI-compatible server, which logs and inspects what goes by."""
