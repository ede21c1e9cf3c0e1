"""The choices and limits of a replay's options. This module imports nothing, so that `--help` stays quick."""

ROUTERS = ("round-robin", "sticky", "prefix")
MOST_REPLICAS = 4096
HOSTED_CACHES = ("anthropic", "openai", "deepseek")
MOST_JOBS = 256
