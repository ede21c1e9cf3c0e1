"""What every kind of cache does for the scheduler."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pkgutil import resolve_name
from typing import Protocol

from engine import events as ev
from engine.cache.groups import Name
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence

Emit = Callable[[ev.Event], None]


class Listener(Protocol):
    """Hears what is needed to explain a miss. That is far cheaper than listening to all events."""

    def evicted(self, by: int, names: Collection[Name]) -> None:
        """`by` is the request that needed the room."""

    def stored(self, names: Collection[Name]) -> None:
        """Only a hybrid model's cache calls this. Any other cache stores every full block."""


class Cache(ABC):
    """Each kind implements the abstract methods. The others default to what suits a cache that keeps every token."""

    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        self.spec = spec
        # Blocks evicted so far.
        self.evictions = 0
        # How often it has been cleared.
        self._epoch = 0
        self._emit = emit
        self._listener = listener

    @abstractmethod
    def lookup(self, sequence: Sequence) -> BlockTable:
        """A table of the leading blocks that its tokens would hit. Changes nothing."""

    @abstractmethod
    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        """Whether the table, admitted or not, could grow to this many tokens."""

    @abstractmethod
    def admit(self, table: BlockTable) -> None:
        """Hold the blocks of a lookup that was just made, so that they cannot be evicted."""

    @abstractmethod
    def grow(self, table: BlockTable, num_tokens: int) -> None:
        """Hold blocks for this many tokens, evicting as needed. Ask `has_room` first.

        Full blocks can be hit at once, before their KV is computed, unless its kind `stores_after_pass`.
        """

    @abstractmethod
    def discard(self, table: BlockTable, num_computed: int) -> None:
        """Take back the keys of the blocks past this many tokens, as their KV was never written."""

    @abstractmethod
    def release(self, table: BlockTable, *, finished: bool) -> None:
        """Let go of its blocks. Those with a key stay cached."""

    @abstractmethod
    def clear(self) -> None:
        """Forget every key. Running requests keep their blocks, but no later request can hit them."""

    def names(self) -> Collection[Name]:
        """The names of all blocks that can be hit now. A cache of slots has none."""
        return ()

    def store(self, table: BlockTable, num_tokens: int) -> None:
        """Let others hit the full blocks of this many tokens. Only for a kind that `stores_after_pass`."""
        return

    def begin_step(self) -> None:
        """The model has computed all that was scheduled before."""
        return

    def cut(self, table: BlockTable, start: int, end: int) -> int:
        """Where a chunk has to end that the budget would let run from `start` to `end`."""
        return end

    def can_admit(self, table: BlockTable, chunk_end: int) -> bool:
        # Room for the whole prompt, not only its first chunk: otherwise long prompts preempt each other.
        return self.has_room(table, table.sequence.num_tokens)

    def release_passed(self, table: BlockTable) -> None:
        """Let go of the blocks that a running request no longer reads."""
        return

    def idle_steps(self, table: BlockTable) -> int:
        """How many of its next decoding steps change nothing here. By default a reply is stored when it ends."""
        return sys.maxsize


def make_cache(
    spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None, *, in_runs: bool = False
) -> Cache:
    """`in_runs` promises that every sequence's keys are `KeyRuns`, and that no events are wanted."""
    implementation = spec.kind.implementation
    if spec.is_hybrid:
        implementation = "engine.cache.hybrid:HybridPool"
    elif in_runs and spec.num_blocks is None and spec.slots is None:
        # With no limit all caches of blocks hit the same, so keys are enough.
        implementation = "engine.cache.unlimited:KeySet"
    cache: Cache = resolve_name(implementation)(spec, emit, listener)
    return cache
