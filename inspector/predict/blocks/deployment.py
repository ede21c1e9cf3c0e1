"""The servers that a log is replayed on."""

import math
from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import VLLM
from engine.cache.spec import CacheSpec
from engine.events import OffloadRules
from engine.kv_shape import Precision
from inspector.diagnosis.memory import Memory
from inspector.logs.notes import Notes
from inspector.logs.request import Request
from inspector.predict.blocks.attributor import BlockAttributor
from inspector.predict.blocks.predictor import BlockPredictor
from inspector.predict.hosted.rules import factors_by_name
from inspector.predict.keys import KeyedRequest, KeyMaker
from inspector.predict.protocol import CacheFacts, Emit, EventSink, MakeKeys
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Factors


class SmallestBlock(Struct, frozen=True):
    """The smallest block that any setting gives a model whose Mamba state sets one."""

    size: int
    bytes: int
    # What to change on the server.
    changes: tuple[str, ...]


class Pool(Struct, frozen=True):
    """A replica's blocks from some time on. As a multiple of the deployment's, they follow any change of layout."""

    replica: int
    since: float
    scale: Fraction


def unless_hosted(models: frozenset[str | None], request: Request) -> Request:
    """A call that went to a provider loses its prompt. Its own reply outranks its model's name."""
    is_hosted = request.model in models and (request.provider or (request.model and not request.served_by))
    return request.sent_elsewhere() if is_hosted else request


class Deployment(Struct, frozen=True):
    # Of each replica. Where `pools` differ, it has the smallest that a replica has now.
    cache: CacheSpec
    replicas: int = 1
    router: str = "round-robin"
    # How long a step of the scheduler takes. None to go by the log's own durations, or else one request at a time.
    step_ms: float | None = None
    # These two are known from a model's config.
    precision: Precision | None = None
    smallest_block: SmallestBlock | None = None
    # Of each replica, but for LMCache's, which they share.
    offload: OffloadRules | None = None
    # How many GPUs' parts of a block an offload tier holds.
    copies: int = 1
    # A server does not name its type or its GPUs, so `block_bytes` is a guess unless the user does.
    is_type_known: bool = True
    # Whether the block size is that of a hash trace, and so not the server's.
    has_trace_blocks: bool = False
    # What the log calls each replica, for the router "logged".
    replica_names: tuple[str, ...] = ()
    # In order of time. Empty if the log's servers all had one size.
    pools: tuple[Pool, ...] = ()
    is_what_if: bool = False
    # In a mixed log, the models that a provider ran.
    hosted_models: frozenset[str | None] = frozenset()

    @property
    def facts(self) -> CacheFacts:
        cache = self.cache
        return CacheFacts(
            cache.kind.name,
            "token" if cache.slots else "block",
            cache.block_size,
            self.replicas,
            self.replica_names,
            is_own_server=True,
            is_what_if=self.is_what_if,
            offloads=self.offload is not None,
            # llama-server's settings are found by dozens of replays.
            needs_all_text=cache.slots is not None,
            compares_tokens=bool(cache.slots and cache.slots.reuse),
            why_less="its cache may be smaller, of another kind, spread over replicas or shared with other traffic",
            why_more="its cache may have been warm, have an offload tier, or hold replies that the log lacks",
            options="--slots and --cache-ram" if cache.slots else "--model, --block-size and --num-blocks",
        )

    @property
    def kv_bytes(self) -> int:
        return (self.precision or Precision()).kv_bytes

    def screened(self, request: Request) -> Request:
        return unless_hosted(self.hosted_models, request)

    def encoder(self, plain: Encoder) -> Encoder:
        return plain

    def key_maker(self) -> MakeKeys:
        return KeyMaker(self).of

    def refusal(self, num_tokens: int, longest: int = 0) -> str:
        cache = self._largest()
        return "" if cache.fitting(num_tokens) == num_tokens else cache.refusal(num_tokens, longest or num_tokens)

    def fitted(self, keyed: KeyedRequest) -> KeyedRequest:
        total = self._largest().fitting(keyed.total_tokens)
        return keyed if total == keyed.total_tokens else replace(keyed, total_tokens=total)

    def _largest(self) -> CacheSpec:
        return self._scaled(max(pool.scale for pool in self.pools)) if self.pools else self.cache

    def _scaled(self, scale: Fraction) -> CacheSpec:
        return replace(self.cache, num_blocks=self.cache.num_blocks and math.ceil(scale * self.cache.num_blocks))

    def cache_at(self, replica: int, time: float) -> CacheSpec:
        if not (pools := [pool for pool in self.pools if pool.replica == replica]):
            return self.cache
        return self._scaled(next((pool for pool in reversed(pools) if pool.since <= time), pools[0]).scale)

    def replicas_called(self, name: str | None) -> Sequence[int]:
        """All of them, unless the log tells them apart."""
        is_known = self.replicas > 1 and name in self.replica_names
        return [self.replica_names.index(name)] if is_known else range(self.replicas)

    def predictor(self, emit: Emit, memory: Memory | None = None, sink: EventSink | None = None) -> BlockPredictor:
        return BlockPredictor(self, emit, memory is not None, sink)

    def attributor(self, memory: Memory, notes: Notes) -> BlockAttributor:
        return BlockAttributor(self.cache, self.replicas, memory)

    def price_factors(self, request: Request) -> Factors:
        return factors_by_name(request.model)

    def with_cache(self, **changes: object) -> "Deployment":
        return replace(self, cache=replace(self.cache, **changes))

    def with_blocks(self, num_blocks: int | None) -> "Deployment":
        """If that is no less than it has, a pool that is larger still stays as it is."""
        pools: tuple[Pool, ...] = ()
        if num_blocks and (now := self.cache.num_blocks) and num_blocks >= now:
            pools = tuple(replace(one, scale=max(one.scale * now / num_blocks, Fraction(1))) for one in self.pools)
        return replace(self.with_cache(num_blocks=num_blocks), pools=pools)

    def with_slots(self, **changes: object) -> "Deployment":
        assert self.cache.slots is not None
        return self.with_cache(slots=replace(self.cache.slots, **changes))

    def with_slot_count(self, count: int) -> "Deployment":
        """Each slot holds as many tokens as it does now."""
        assert self.cache.slots is not None
        if count == self.cache.slots.count:
            return self
        context = self.cache.num_blocks and self.cache.fitting(self.cache.num_blocks) * count
        return self.with_slots(count=count, unified=False).with_blocks(context)

    @property
    def has_limit(self) -> bool:
        """Of a replica's room or speed."""
        return bool(self.cache.num_blocks or self.cache.is_hybrid or self.cache.slots or self.step_ms or self.offload)

    def ideal(self) -> "Deployment":
        cache = self.cache
        if not (self.has_limit or self.replicas > 1 or cache.kind.stores_after_pass):
            return self
        # The server still decides what a request's options do.
        return Deployment(CacheSpec(cache.block_size, kind=VLLM._replace(server=cache.kind.server)))
