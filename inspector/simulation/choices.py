"""What a replay can be asked for. Apart from the replay, for a quick `--help`."""

CACHES = ("vllm", "vllm-0.23", "radix")
ROUTERS = ("round-robin", "sticky", "prefix")
MOST_REPLICAS = 4096
