"""What the dashboard plays when it is given no log."""

from itertools import islice

from msgspec.structs import replace

from inspector.logs.log import Log
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path

# Runs of prompts from each sample. Hits, shared blocks, misses and an eviction all come early.
_RUNS = (
    ("support_bot", 3),
    ("clock_first", 2),
    ("support_bot", 2),
    ("tenants", 5),
    ("support_bot", 3),
    ("retrieval", 5),
    ("agent_tools", 5),
    ("clock_first", 2),
    ("support_bot", 4),
)
# A pool small enough to overflow within the first few prompts.
DEMO_POOL_TOKENS = 768


def demo_traffic() -> Log:
    samples = {name: iter(read_logs([str(sample_path(name))]).requests) for name in dict(_RUNS)}
    requests = (request for name, count in _RUNS for request in islice(samples[name], count))
    return Log([replace(request, index=index) for index, request in enumerate(requests)], [])
