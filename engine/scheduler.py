"""The scheduler: it admits, grows, preempts and releases requests, on any kind of cache.

Whoever drives it says when a step happens and which tokens follow: the model in `engine.core`, a logged reply in
`inspector.simulation`, or a program through `PrefixCache`.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec import Struct

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.cache.protocol import BlockTable, Cache, Emit


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    # The keys of its prompt and reply. In a replay they may run ahead of `num_tokens`.
    chain: KeyChain
    # Its prompt, and the reply so far.
    num_tokens: int
    # Leading tokens that hit, or that a step has been given to compute.
    num_computed: int = 0
    # What it hit when it was first admitted, which is what a server reports.
    cached_tokens: int = 0
    preemptions: int = 0
    # None unless it is running.
    table: BlockTable | None = None

    def extend(self, token_ids: Collection[int]) -> None:
        self.chain.extend(token_ids)
        self.num_tokens += len(token_ids)


S = TypeVar("S", bound=Sequence)


class Chunk(Struct, Generic[S], frozen=True):
    """The tokens `start:end` of a sequence, computed in one step."""

    sequence: S
    table: BlockTable
    start: int
    end: int

    @property
    def samples(self) -> bool:
        """Whether it reaches the newest token, and so gives the next one."""
        return self.end == self.sequence.num_tokens


class Limits(Struct, frozen=True):
    max_running: int = sys.maxsize
    # The tokens of one step: when it begins with nothing running, and otherwise.
    idle_budget: int = sys.maxsize
    busy_budget: int = sys.maxsize


_NO_LIMITS = Limits()


class Scheduler(Generic[S]):
    """First come, first served. When the cache is short of room, the newest running sequence gives way."""

    def __init__(
        self,
        cache: Cache,
        limits: Limits = _NO_LIMITS,
        emit: Emit | None = None,
        on_admit: Callable[[S], None] | None = None,
    ) -> None:
        """`on_admit` is called once a sequence has its hit, before it takes any block. Also after a preemption."""
        self.cache = cache
        self.waiting: deque[S] = deque()
        # In order of admission.
        self.running: dict[S, None] = {}
        self._limits = limits
        self._emit = emit
        self._on_admit = on_admit

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """One step, in vLLM's order: the running sequences, and then the waiting ones unless any was preempted."""
        chunks: list[Chunk[S]] = []
        budget = self._limits.busy_budget if self.running else self._limits.idle_budget
        queued = len(self.waiting)
        for sequence in list(self.running):
            end = min(sequence.num_tokens, sequence.num_computed + budget)
            if end > sequence.num_computed and self._make_room(sequence, end):
                budget -= end - sequence.num_computed
                chunks.append(self.advance(sequence, end))
        preempted = len(self.waiting) > queued
        while budget and self.waiting and not preempted and self.admit(self.waiting[0]):
            sequence = self.waiting.popleft()
            end = min(sequence.num_tokens, sequence.num_computed + budget)
            budget -= end - sequence.num_computed
            chunks.append(self.advance(sequence, end))
        return chunks

    def admit(self, sequence: S) -> bool:
        """Start it on the blocks that it hits. Returns False, and changes nothing, if it has to wait."""
        if len(self.running) >= self._limits.max_running:
            return False
        table = self.cache.lookup(sequence.id, sequence.chain, sequence.num_tokens)
        # Room for the whole prompt, not only its first chunk: otherwise long prompts preempt each other.
        if not self.cache.has_room(table, sequence.num_tokens):
            return False
        self.running[sequence] = None
        sequence.table, sequence.num_computed = table, table.num_keyed * self.cache.spec.block_size
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.num_computed
        if self._on_admit:
            self._on_admit(sequence)
        self.cache.admit(table)
        return True

    def advance(self, sequence: S, end: int) -> Chunk[S]:
        """Take blocks for a running sequence's tokens up to `end`. There must be room."""
        assert sequence.table is not None
        self.cache.grow(sequence.table, end)
        start, sequence.num_computed = sequence.num_computed, end
        return Chunk(sequence, sequence.table, start, end)

    def remove(self, sequence: S) -> None:
        """Whether it is running, waiting, or gone already."""
        if sequence.table is not None:
            del self.running[sequence]
            self.cache.release(sequence.table)
            sequence.table = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: S) -> None:
        """Take its blocks away. The full ones stay cached, so it may get most of its work back when it resumes."""
        if self._emit:
            self._emit(ev.RequestPreempted(sequence.id))
        self.remove(sequence)
        sequence.preemptions += 1

    def _make_room(self, sequence: S, num_tokens: int) -> bool:
        """Preempt from the newest on, until there is room. Returns False if `sequence` itself had to go."""
        while sequence.table and not self.cache.has_room(sequence.table, num_tokens):
            self.preempt(victim := next(reversed(self.running)))
            self.waiting.appendleft(victim)
        return sequence.table is not None
