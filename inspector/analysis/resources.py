"""What an analysis may use, and whom it tells of its progress."""

from msgspec import Struct, field

from inspector.logs.log import Log
from inspector.logs.store import StoredRequests
from inspector.runtime.progress import Progress, quiet
from inspector.runtime.workers import Workers

# Up to here a log takes a few hundred MB in memory, where all of it explains misses and every fix replays all of it.
MOST_REQUESTS = 20_000
_MOST_BYTES = 128 << 20
# A hash trace has no text, and takes less than a fifth of the room.
_MOST_OF_A_TRACE = 100_000


class Resources(Struct, frozen=True):
    workers: Workers = field(default_factory=Workers)
    progress: Progress = quiet
    # Whether to hold even a long log in memory.
    in_memory: bool = False
    # The index of a request whose report must be kept whole.
    wanted: int | None = None

    def streams(self, log: Log) -> bool:
        if self.in_memory or not isinstance(requests := log.requests, StoredRequests):
            return False
        most = _MOST_OF_A_TRACE if log.trace_block_size else MOST_REQUESTS
        return len(requests) > most or requests.num_bytes > _MOST_BYTES
