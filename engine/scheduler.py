"""The scheduler: it admits, grows, preempts and releases requests, on any kind of cache.

Whoever drives it says when a step happens and which tokens follow: the model in `engine.core`, a logged reply in
`inspector.predict`, or a program through `PrefixCache`.
"""

import sys
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, TypeVar

from msgspec import Struct

from engine import events as ev
from engine.cache.protocol import Cache, Emit
from engine.sequence import BlockTable, Sequence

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
_IDLE_STEPS = attrgetter("idle_steps")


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
        # Where the cache stores a prompt only after its forward pass: those that it has yet to store, oldest first.
        self.unstored: dict[S, None] = {}
        self._stores_after_pass = cache.spec.kind.stores_after_pass
        self._limits = limits
        self._emit = emit
        self._on_admit = on_admit

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """One step, in vLLM's order: the running sequences, and then the waiting ones unless any was preempted."""
        self.cache.begin_step()
        self.store_prompts()
        chunks: list[Chunk[S]] = []
        budget = self._limits.busy_budget if self.running else self._limits.idle_budget
        queued = len(self.waiting)
        for sequence in list(self.running):
            if not budget:
                break
            if sequence.idle_steps:
                sequence.idle_steps -= 1
                budget -= 1
            elif sequence.table and (start := sequence.num_computed) < sequence.num_tokens:
                end = self.cache.cut(sequence.table, start, min(sequence.num_tokens, start + budget))
                if end > start and self.make_room(sequence, end):
                    budget -= end - start
                    chunks.append(self.advance(sequence, end))
        preempted = len(self.waiting) > queued
        while budget and self.waiting and not preempted and (chunk := self.admit(self.waiting[0], budget)):
            self.waiting.popleft()
            budget -= chunk.end - chunk.start
            chunks.append(chunk)
        return chunks

    def store_prompts(self) -> None:
        """Those whose forward pass is over can be hit from now on."""
        for sequence in list(self.unstored) if self.unstored else ():
            if sequence.table and not sequence.is_in_pass:
                del self.unstored[sequence]
                self.cache.store(sequence.table, min(sequence.num_computed, sequence.prompt_tokens))

    def skip_idle_steps(self, most: int) -> int:
        """Pass over the steps in which no running sequence asks anything of the cache. Returns how many."""
        if not 0 < len(self.running) <= self._limits.busy_budget:
            return 0
        steps = min(most, *map(_IDLE_STEPS, self.running))
        if steps:
            for sequence in self.running:
                sequence.idle_steps -= steps
        return steps

    def admit(self, sequence: S, budget: int = sys.maxsize) -> Chunk[S] | None:
        """Start it on the blocks that it hits, and give it a first chunk. If it has to wait, nothing changes."""
        if len(self.running) >= self._limits.max_running:
            return None
        table = self.cache.lookup(sequence)
        hit = table.num_keyed * self.cache.spec.block_size
        end = self.cache.cut(table, hit, min(sequence.num_tokens, hit + budget))
        if end == hit or not self.cache.can_admit(table, end):
            return None
        if sequence.preemptions:
            sequence.recomputed_tokens += max(sequence.num_computed - hit, 0)
        else:
            sequence.cached_tokens = hit
        self.running[sequence] = None
        sequence.table, sequence.num_computed = table, hit
        if self._on_admit:
            self._on_admit(sequence)
        self.cache.admit(table)
        return self.advance(sequence, end)

    def make_room(self, sequence: S, num_tokens: int) -> bool:
        """Preempt from the newest on, until there is room. Returns False if `sequence` itself had to go."""
        assert sequence.table is not None
        self.cache.release_passed(sequence.table)
        while sequence.table and not self.cache.has_room(sequence.table, num_tokens):
            self.preempt(victim := next(reversed(self.running)))
            self.waiting.appendleft(victim)
        return sequence.table is not None

    def advance(self, sequence: S, end: int) -> Chunk[S]:
        """Take blocks for a running sequence's tokens up to `end`. There must be room."""
        assert sequence.table is not None
        self.cache.grow(sequence.table, end)
        start, sequence.num_computed = sequence.num_computed, end
        if self._stores_after_pass and start < sequence.prompt_tokens:
            self.unstored[sequence] = None
        return Chunk(sequence, sequence.table, start, end)

    def remove(self, sequence: S, *, finished: bool = True) -> None:
        """Whether it is running, waiting, or gone already."""
        if sequence.table is not None:
            del self.running[sequence]
            self.unstored.pop(sequence, None)
            if finished and self._stores_after_pass:
                self.cache.store(sequence.table, sequence.num_computed)
            self.cache.release(sequence.table, finished=finished)
            sequence.table = None
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: S) -> None:
        """Take its blocks away. The full ones stay cached, so it may get most of its work back when it resumes."""
        sequence.num_computed -= sequence.idle_steps
        sequence.num_tokens -= sequence.idle_steps
        sequence.idle_steps = 0
        if self._emit:
            self._emit(ev.RequestPreempted(sequence.id, sequence.num_computed))
        self.remove(sequence, finished=False)
        sequence.preemptions += 1
