"""The prefix cache and the model that uses it. Never imports `inspector`."""
