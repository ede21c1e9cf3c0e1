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


class SlotRules(_Data, frozen=True):
    """llama-server's settings. The defaults are its own."""

    count: int = 4
    # Whether the slots share one buffer, as they do unless their number is given.
    unified: bool = True
    # 0 turns the RAM cache off, and None lifts its limit.
    ram_mib: int | None = 8192
    # A slot is chosen for its content if it has more than this share of the prompt.
    similarity: float = 0.1
    # The shortest run of tokens that is reused beyond the common prefix. 0 is off.
    reuse: int = 0
    # The model's, which add to the size of a saved sequence.
    layers: int = 0


class OffloadRules(_Data, frozen=True):
    """A server's tier in CPU memory."""

    # Its size in GPU blocks, and the tokens that it stores as one.
    blocks: int
    chunk: int
    backend: Literal["native", "hicache", "lmcache"] = "native"
    # Whether a disk with no limit stands behind it.
    has_disk: bool = False


class HostedCaches(_Data, frozen=True):
    """Whose rules the calls of a predicted hosted cache follow."""

    # In the order of their first calls. If the user asked for one, it takes every call.
    providers: tuple[str, ...]
    is_asked: bool = False
    # The provider of each model whose name does not tell it.
    by_model: tuple[tuple[str | None, str], ...] = ()
    # The user's changes to the table of rules.
    rules_file: str | None = None
    rules_text: str | None = None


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
    # Whether the embedded engine's model has window layers. It keeps all their blocks, which vLLM does not.
    has_windows: bool = False
    # The rest describe a simulated server. A hybrid model's groups are written as in `window:128,full`.
    groups: str = "full"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    step_ms: float | None = None
    block_bytes: int | None = None
    slots: SlotRules | None = None
    offload: OffloadRules | None = None
    hosted: HostedCaches | None = None
    # Set if nothing is predicted, and each request only has its server's counts: why.
    reported_only: str | None = None
    origin: Literal["engine", "simulation", "proxy"] = "engine"
    # Whether it is an offload tier of another server. That holds copies, and serves no request itself.
    is_tier: bool = False
    # As the embedded engine's warm-up timed them: what any step takes, and the rate of its tokens on top of that.
    step_overhead_ms: float | None = None
    prefill_tokens_per_second: float | None = None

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
    # Its place in `Ready.groups`.
    group: int = 0

    @property
    def token_ids(self) -> "array[int]":
        return unpack(self.tokens)


class BlocksHit(_Event, frozen=True, tag="BlocksHit"):
    request: int
    blocks: tuple[int, ...]
    group: int = 0


class BlocksEvicted(_Event, frozen=True, tag="BlocksEvicted"):
    """Cached blocks lost their keys to make room for `request`. In another server's stream, 0 is unknown."""

    request: int
    blocks: tuple[int, ...]
    # How many more went that we never saw stored.
    unseen: int = 0


class BlocksAllocated(_Event, frozen=True, tag="BlocksAllocated"):
    request: int
    blocks: tuple[int, ...]
    group: int = 0


class BlocksStored(_Event, frozen=True, tag="BlocksStored"):
    request: int
    blocks: tuple[CachedBlock, ...]


class BlocksDiscarded(_Event, frozen=True, tag="BlocksDiscarded"):
    """A step failed, so these blocks lost their keys."""

    request: int
    blocks: tuple[int, ...]


class BlocksReleased(_Event, frozen=True, tag="BlocksReleased"):
    """Last first. These are all of the request's blocks, but on a hybrid model they go a few at a time."""

    request: int
    blocks: tuple[int, ...]


class BlocksDemoted(_Event, frozen=True, tag="BlocksDemoted"):
    """Old Mamba states, which are now evicted before any other cached block."""

    request: int
    blocks: tuple[int, ...]


class HeldTokens(_Data, frozen=True):
    """A sequence in one of llama-server's slots, or in its RAM cache."""

    request: int
    tokens: int
    running: bool = False


class SlotsChanged(_Event, frozen=True, tag="SlotsChanged"):
    """All that a cache of slots holds now."""

    # None for an empty one.
    slots: tuple[HeldTokens | None, ...]
    # The oldest sequences of the RAM cache, oldest first; then how many it has, and their size.
    saved: tuple[HeldTokens, ...] = ()
    num_saved: int = 0
    saved_bytes: int = 0


class SlotChoice(_Data, frozen=True):
    slot: int
    # The longest prefix of the prompt in any slot or in the RAM cache, whether it was used or not.
    held_tokens: int
    # A longer prefix that it once held; the request that destroyed it; and whether that pushed it out of RAM.
    lost_tokens: int = 0
    lost_to: int | None = None
    from_ram: bool = False


class CallServed(_Data, frozen=True):
    """What a hosted cache did with a call beyond its read, in the provider's tokens."""

    prompt_tokens: int
    written: int = 0
    # The part of `written` that is for the longer lifetime.
    written_long: int = 0
    # Its read with one more limit lifted each time: readiness, lifetime, settings, lookback, minimum.
    lifted_reads: tuple[int, ...] = ()
    # The last content block that it read whole, and the last that it would have with no limit.
    last_read: int = -1
    last_matched: int = -1
    # The blocks that it writes at, each with the name of the longer lifetime if it asks for that.
    breakpoints: tuple[tuple[int, str | None], ...] = ()
    # For how long the entry that it would have read, had none expired, had lain unused.
    idle_seconds: float | None = None
    # Whether an earlier call's usage gave the size of its read.
    is_exact: bool = True

    def state_of(self, block: int) -> Literal["read", "written", "plain"]:
        if block <= self.last_read:
            return "read"
        return "written" if self.written and any(block <= at for at, _ in self.breakpoints) else "plain"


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
    choice: SlotChoice | None = None
    call: CallServed | None = None
    # The part of `cached_tokens` that came from an offload tier.
    offload_tokens: int = 0


class RequestPreempted(_Event, frozen=True, tag="RequestPreempted"):
    request: int
    # How many tokens it had KV for.
    computed_tokens: int = 0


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
    # How many of its first new blocks an offload tier had, so that they were loaded and not computed.
    loaded: int = 0


class Resized(_Event, frozen=True, tag="Resized"):
    """More is known of another server's sizes than its `Ready` said. Its blocks stay."""

    block_size: int
    num_blocks: int
    offload: OffloadRules | None = None


class Incomplete(_Event, frozen=True, tag="Incomplete"):
    """Events were missed, so the picture is partial until the cache is next cleared."""

    reason: str


class ServerCounted(_Event, frozen=True, tag="ServerCounted"):
    """From its metrics, in tokens since it started."""

    queried_tokens: int
    hit_tokens: int
    # The parts of the hits that came from an offload tier in CPU memory, and from storage.
    cpu_tokens: int = 0
    storage_tokens: int = 0

    @property
    def hit_rate(self) -> float | None:
        return self.hit_tokens / self.queried_tokens if self.queried_tokens else None

    @property
    def by_tier(self) -> dict[str, int]:
        on_gpu = self.hit_tokens - self.cpu_tokens - self.storage_tokens
        return {"GPU": on_gpu, "CPU": self.cpu_tokens, "storage": self.storage_tokens}

    def since(self, before: "ServerCounted | None") -> "ServerCounted":
        """A count that has fallen shows a restart, and all of it is new."""
        if before is None or self.queried_tokens < before.queried_tokens or self.hit_tokens < before.hit_tokens:
            return self
        return ServerCounted(self.queried_tokens - before.queried_tokens, self.hit_tokens - before.hit_tokens)


class RequestReported(_Event, frozen=True, tag="RequestReported"):
    """What a server's reply said of a request that we predicted."""

    request: int
    cached_tokens: int | None = None
    prompt_tokens: int | None = None
    ttft_ms: float | None = None
    # From the server's KV events: the blocks that held its prompt, by our numbers.
    server_blocks: tuple[int, ...] | None = None
    # The position of the block that it missed, if that had been evicted; and the request that needed the room.
    evicted_block: int | None = None
    evicted_by: int | None = None
    # Whether that block went with a reset of the whole cache.
    cleared: bool = False


class ServerLoad(_Event, frozen=True, tag="ServerLoad"):
    """From its metrics: its requests now, and its preemptions since it started."""

    running: int
    waiting: int
    preemptions: int | None = None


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
    | BlocksDemoted
    | SlotsChanged
    | CacheCleared
    | RequestQueued
    | RequestAdmitted
    | RequestPreempted
    | TokenGenerated
    | RequestFinished
    | ChainStored
    | Resized
    | Incomplete
    | ServerCounted
    | ServerLoad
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
