"""What an analysis may use, and whom it tells of its progress."""

from msgspec import Struct, field

from inspector.diagnosis.memory import FOR_A_LOG, FOR_A_LONG_LOG, FOR_A_LONG_TRACE, Memory
from inspector.logs.log import Log
from inspector.logs.store import StoredRequests
from inspector.runtime.progress import Progress, quiet
from inspector.runtime.workers import Workers

# Up to here a log takes a few hundred MB in memory, where all of it explains misses and every fix replays all of it.
MOST_REQUESTS = 20_000
_MOST_BYTES = 128 << 20
# A hash trace has no text, and takes less than a fifth of the room.
_MOST_OF_A_TRACE = 100_000
# A log with no prompts gives the same report from disk, where it is only slower.
_MOST_OF_USAGE = 5000


class Budget(Struct, frozen=True):
    workers: Workers = field(default_factory=Workers)
    progress: Progress = quiet
    # Whether to hold even a long log in memory.
    in_memory: bool = False
    # The index of the request that `explain` shows, whose report is kept whole.
    explain_index: int | None = None
    # How many of the findings the fixed requests have the fixes of. None for all.
    steps: int | None = None

    def streams(self, log: Log) -> bool:
        stored = [requests for requests in (log.requests, log.promptless) if isinstance(requests, StoredRequests)]
        most = _MOST_OF_A_TRACE if log.trace_block_size else MOST_REQUESTS
        most = most if log.requests else min(most, _MOST_OF_USAGE)
        is_long = sum(map(len, stored)) > most or sum(requests.num_bytes for requests in stored) > _MOST_BYTES
        return is_long and not self.in_memory

    def memory(self, log: Log) -> Memory:
        if not self.streams(log):
            return FOR_A_LOG
        return FOR_A_LONG_TRACE if log.trace_block_size else FOR_A_LONG_LOG
