"""The servers that a log is replayed on."""

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.spec import CacheSpec
from engine.kv_shape import Precision
from inspector.prompts.prices import Pricing


class SmallestBlock(Struct, frozen=True):
    """The smallest block that any setting gives a model whose Mamba state sets one."""

    size: int
    bytes: int
    # What to change on the server.
    changes: tuple[str, ...]


class Deployment(Struct, frozen=True):
    # Of each replica.
    cache: CacheSpec
    replicas: int = 1
    router: str = "round-robin"
    # How long a step of the scheduler takes. None to go by the log's own durations, or else one request at a time.
    step_ms: float | None = None
    # These two are known from a model's config.
    precision: Precision | None = None
    smallest_block: SmallestBlock | None = None
    # Set where some of the log's models have a price.
    pricing: Pricing | None = None

    def with_cache(self, **changes: object) -> "Deployment":
        return replace(self, cache=replace(self.cache, **changes))

    def with_blocks(self, num_blocks: int | None) -> "Deployment":
        return self.with_cache(num_blocks=num_blocks)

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

    def ideal(self) -> "Deployment":
        """One cache that keeps every block, where only the prompts decide what hits."""
        cache = self.cache
        has_limit = cache.num_blocks or cache.is_hybrid or cache.slots or self.replicas > 1 or self.step_ms
        return Deployment(CacheSpec(cache.block_size)) if has_limit else self
