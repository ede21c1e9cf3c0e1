"""How much of the past is kept to explain misses. What is older can no longer explain one."""

from msgspec import Struct
from msgspec.structs import replace


class Memory(Struct, frozen=True):
    requests: int
    # The ids of those requests.
    ids: int
    # Evicted keys, for each replica.
    keys: int
    # Characters of text whose fingerprints are at hand. Others are computed again.
    text: int
    # Set for a log's replay, whose keys come in runs and whose chats share their messages. So evictions are kept by
    # branch, for this many, and only the ids that a chat adds count.
    branches: int | None = None

    @property
    def entries(self) -> int:
        """For each of the caches that explain a hosted one. Without breakpoints, an entry stands for 32 tokens."""
        return self.keys // 4


# A live source never ends, and gets about 200 MB.
FOR_A_STREAM = Memory(requests=5000, ids=5_000_000, keys=400_000, text=4_000_000)
# A file that is held in memory is remembered whole, within a few GB.
FOR_A_FILE = Memory(requests=250_000, ids=500_000_000, keys=20_000_000, text=48_000_000)
FOR_A_LOG = replace(FOR_A_FILE, branches=2_000_000)
# About 100 MB for chats. At a million requests a day, that is the last ten minutes.
FOR_A_LONG_LOG = Memory(requests=7000, ids=8_000_000, keys=1_500_000, text=4_000_000, branches=30_000)
# A hash trace has no text, so ten times as much takes the same room.
FOR_A_LONG_TRACE = Memory(requests=70_000, ids=8_000_000, keys=1_500_000, text=1000, branches=100_000)
