"""What every kind of cache does for the scheduler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Protocol

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.cache.spec import CacheSpec

Emit = Callable[[ev.Event], None]
# Takes the request that needed room, and the keys that were evicted for it. Far cheaper than listening to all events.
OnEvict = Callable[[int, Sequence[bytes]], None]


@dataclass(slots=True, eq=False)
class BlockTable:
    """One request's place in a cache."""

    request: int
    chain: KeyChain
    # How many of its leading blocks can be hit. After a lookup, that is its own hit.
    num_keyed: int = 0
    # In position order.
    blocks: list[int] = field(default_factory=list)
    # Whether it holds those blocks, which it does from `admit` to `release`.
    held: bool = False
    # How often the cache had been cleared when it was looked up.
    epoch: int = 0

    def stored(self, start: int, end: int) -> ev.BlocksStored:
        """The event for its blocks at these positions."""
        chain = self.chain
        contents = (
            ev.CachedBlock(
                self.blocks[at], chain.keys[at], chain.keys[at - 1] if at else chain.root, at, chain.block_tokens(at)
            )
            for at in range(start, end)
        )
        return ev.BlocksStored(self.request, tuple(contents))


class Cache(Protocol):
    spec: CacheSpec
    # Blocks evicted so far.
    evictions: int

    def lookup(self, request: int, chain: KeyChain, num_tokens: int) -> BlockTable:
        """A table of the leading blocks that these tokens would hit. Changes nothing."""

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        """Whether the table, admitted or not, could grow to this many tokens."""

    def admit(self, table: BlockTable) -> None:
        """Hold the blocks of a lookup that was just made, so that they cannot be evicted."""

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        """Hold blocks for this many tokens, evicting as needed. Ask `has_room` first.

        Full blocks can be hit at once, before their KV is computed, so requests of one step share them.
        """

    def discard(self, table: BlockTable, num_computed: int) -> None:
        """Take back the keys of the blocks past this many tokens, as their KV was never written."""

    def release(self, table: BlockTable) -> None:
        """Let go of its blocks. Those with a key stay cached."""

    def clear(self) -> None:
        """Forget every key. Running requests keep their blocks, but no later request can hit them."""


def make_cache(spec: CacheSpec, emit: Emit | None = None, on_evict: OnEvict | None = None) -> Cache:
    # With no limit all kinds hit the same, so unless someone watches the blocks, their keys are enough.
    keys_suffice = spec.num_blocks is None and emit is None
    implementation = resolve_name("engine.cache.unlimited:KeySet" if keys_suffice else spec.kind.implementation)
    cache: Cache = implementation(spec, emit, on_evict)
    return cache
