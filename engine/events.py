"""Everything an engine tells its subscribers. Folding these gives the pool's own state."""

from array import array
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.keys import unpack

FinishReason = Literal["stop", "length", "cancelled", "refused", "error"]


class _Data(Struct, frozen=True, gc=False, omit_defaults=True):
    """A dashboard keeps hundreds of thousands of these. They form no cycles, so the collector need not visit them."""


class _Event(_Data, frozen=True):
    """Tags and field names are the wire format, which recordings hold. A class can be renamed, but they cannot."""


class Loading(_Event, frozen=True, tag="Loading"):
    stage: str
    done_bytes: int = 0
    total_bytes: int = 0


class Ready(_Event, frozen=True, tag="Ready"):
    model: str
    device: str
    dtype: str
    block_size: int
    num_blocks: int
    context_length: int
    # Above 1 for a hash trace, where each id stands for that many tokens.
    tokens_per_id: int = 1
    # For another server's stream, which has no requests, hits or refcounts. Its `num_blocks` may be 0: unknown.
    inferred: bool = False
    # The name of the cache's kind.
    cache: str = "vllm"

    @property
    def ids_per_block(self) -> int:
        return self.block_size // self.tokens_per_id


class Failed(_Event, frozen=True, tag="Failed"):
    """The engine has ended, and this is why."""

    message: str


class CachedBlock(_Data, frozen=True):
    block: int
    key: bytes
    parent: bytes
    position: int
    # Ids of 4 bytes each, little-endian.
    tokens: bytes

    @property
    def token_ids(self) -> "array[int]":
        return unpack(self.tokens)


class BlocksHit(_Event, frozen=True, tag="BlocksHit"):
    request: int
    blocks: tuple[int, ...]


class BlocksEvicted(_Event, frozen=True, tag="BlocksEvicted"):
    """Cached blocks lost their keys to make room for `request`. In another server's stream, 0 is unknown."""

    request: int
    blocks: tuple[int, ...]
    # How many more went that we never saw stored.
    unseen: int = 0


class BlocksAllocated(_Event, frozen=True, tag="BlocksAllocated"):
    request: int
    blocks: tuple[int, ...]


class BlocksStored(_Event, frozen=True, tag="BlocksStored"):
    request: int
    blocks: tuple[CachedBlock, ...]


class BlocksDiscarded(_Event, frozen=True, tag="BlocksDiscarded"):
    """A step failed, so these blocks lost their keys."""

    request: int
    blocks: tuple[int, ...]


class BlocksReleased(_Event, frozen=True, tag="BlocksReleased"):
    """All of a request's blocks, last first."""

    request: int
    blocks: tuple[int, ...]


class CacheCleared(_Event, frozen=True, tag="CacheCleared"):
    pass


class RequestQueued(_Event, frozen=True, tag="RequestQueued"):
    request: int
    tokens: bytes
    salt: str | None = None
    namespace: str | None = None
    # The prompt's length, where its ids do not give it.
    length: int | None = None

    @property
    def token_ids(self) -> "array[int]":
        return unpack(self.tokens)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // 4 if self.length is None else self.length


class RequestAdmitted(_Event, frozen=True, tag="RequestAdmitted"):
    """Sent again after a preemption; the first one counts towards the hit rate."""

    request: int
    cached_tokens: int
    waited_ms: float


class RequestPreempted(_Event, frozen=True, tag="RequestPreempted"):
    request: int


class TokenGenerated(_Event, frozen=True, tag="TokenGenerated"):
    request: int
    token_id: int
    # What can be shown now. Half a character, or the possible start of a stop string, comes later.
    text: str
    # Since the request reached the engine.
    elapsed_ms: float


class RequestFinished(_Event, frozen=True, tag="RequestFinished"):
    request: int
    reason: FinishReason
    message: str = ""


class ActiveRequest(_Data, frozen=True):
    """A queued or running request, in a snapshot."""

    queued: RequestQueued
    admitted: RequestAdmitted | None
    blocks: tuple[int, ...]
    output: tuple[TokenGenerated, ...]


class Snapshot(_Event, frozen=True, tag="Snapshot"):
    """The whole state, for a subscriber that joined late or fell behind."""

    ready: Ready
    cached: tuple[CachedBlock, ...]
    free_order: tuple[int, ...]
    requests: tuple[ActiveRequest, ...]
    evictions: int


# The rest are not the engine's. The inspector makes them of other servers, and its recordings hold them.


class ChainStored(_Event, frozen=True, tag="ChainStored"):
    """Blocks that a server stored, each the parent of the next, after the cached ones that they follow."""

    request: int
    known: tuple[int, ...]
    blocks: tuple[CachedBlock, ...]
    # The chain from its first block, as a prompt. None where these blocks only lengthen an earlier chain.
    queued: RequestQueued | None = None
    # It follows a block that we never saw stored, so its start is unknown.
    fragment: bool = False


class Incomplete(_Event, frozen=True, tag="Incomplete"):
    """Events were missed, so the picture is partial until the cache is next cleared."""

    reason: str


class ServerCounted(_Event, frozen=True, tag="ServerCounted"):
    """From its metrics, in tokens since it started."""

    queried_tokens: int
    hit_tokens: int


class RequestReported(_Event, frozen=True, tag="RequestReported"):
    """What a server's reply said of a request that we predicted."""

    request: int
    cached_tokens: int | None = None
    prompt_tokens: int | None = None
    ttft_ms: float | None = None


class StepTaught(_Event, frozen=True, tag="StepTaught"):
    """A step of a lesson has run. `result` is the lesson's own."""

    result: bytes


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
    | ChainStored
    | Incomplete
    | ServerCounted
    | RequestReported
    | StepTaught
)


def blocks_of(event: object) -> tuple[int, ...]:
    """The blocks that an event names."""
    if isinstance(event, BlocksStored | ChainStored):
        return tuple(content.block for content in event.blocks)
    return getattr(event, "blocks", ())


def renumbered(event: Event, offset: int) -> Event:
    """The same event, with `offset` added to the number of each request in it."""
    if isinstance(event, Snapshot):
        requests = tuple(
            ActiveRequest(
                replace(active.queued, request=active.queued.request + offset),
                active.admitted and replace(active.admitted, request=active.admitted.request + offset),
                active.blocks,
                tuple(replace(token, request=token.request + offset) for token in active.output),
            )
            for active in event.requests
        )
        return replace(event, requests=requests)
    return replace(event, request=event.request + offset) if offset and hasattr(event, "request") else event


class Batch(_Data, frozen=True):
    """Events published together. An empty batch is a heartbeat."""

    time: float
    step: int
    events: tuple[Event, ...]
