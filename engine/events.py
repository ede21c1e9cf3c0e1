"""Everything an engine tells its subscribers. Folding these gives the pool's own state."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled", "refused", "error"]


@dataclass(frozen=True, slots=True)
class Loading:
    stage: str
    done_bytes: int = 0
    total_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Ready:
    model: str
    device: str
    dtype: str
    block_size: int
    num_blocks: int
    context_length: int


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine has ended, and this is why."""

    message: str


@dataclass(frozen=True, slots=True)
class CachedBlock:
    block: int
    key: bytes
    parent: bytes
    position: int
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BlocksHit:
    request: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BlocksEvicted:
    """Cached blocks lost their keys to make room for `request`."""

    request: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BlocksAllocated:
    request: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BlocksStored:
    request: int
    blocks: tuple[CachedBlock, ...]


@dataclass(frozen=True, slots=True)
class BlocksDiscarded:
    """A step failed, so these blocks lost their keys."""

    request: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class BlocksReleased:
    """All of a request's blocks, last first."""

    request: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class CacheCleared:
    pass


@dataclass(frozen=True, slots=True)
class RequestQueued:
    request: int
    token_ids: tuple[int, ...]
    salt: str | None = None
    namespace: str | None = None


@dataclass(frozen=True, slots=True)
class RequestAdmitted:
    """Sent again after a preemption; the first one counts towards the hit rate."""

    request: int
    cached_tokens: int
    waited_ms: float


@dataclass(frozen=True, slots=True)
class RequestPreempted:
    request: int


@dataclass(frozen=True, slots=True)
class TokenGenerated:
    request: int
    token_id: int
    # What can be shown now. Half a character, or the possible start of a stop string, comes later.
    text: str
    # Since the request reached the engine.
    elapsed_ms: float


@dataclass(frozen=True, slots=True)
class RequestFinished:
    request: int
    reason: FinishReason
    message: str = ""


@dataclass(frozen=True, slots=True)
class ActiveRequest:
    """A queued or running request, in a snapshot."""

    queued: RequestQueued
    admitted: RequestAdmitted | None
    blocks: tuple[int, ...]
    output: tuple[TokenGenerated, ...]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The whole state, for a subscriber that joined late or fell behind."""

    ready: Ready
    cached: tuple[CachedBlock, ...]
    free_order: tuple[int, ...]
    requests: tuple[ActiveRequest, ...]
    evictions: int


Event = (
    Loading
    | Ready
    | Failed
    | Snapshot
    | BlocksHit
    | BlocksEvicted
    | BlocksAllocated
    | BlocksStored
    | BlocksDiscarded
    | BlocksReleased
    | CacheCleared
    | RequestQueued
    | RequestAdmitted
    | RequestPreempted
    | TokenGenerated
    | RequestFinished
)


@dataclass(frozen=True, slots=True)
class Batch:
    """Events published together. An empty batch is a heartbeat."""

    time: float
    step: int
    events: tuple[Event, ...]
