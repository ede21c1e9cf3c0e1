"""What a replay can be asked for. Apart from the replay, for a quick `--help`."""

ROUTERS = ("round-robin", "sticky", "prefix")
MOST_REPLICAS = 4096
HOSTED_CACHES = ("anthropic", "openai", "deepseek")
MOST_JOBS = 256
