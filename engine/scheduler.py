"""Continuous batching: which tokens of which sequences each step computes."""

import time
from collections import deque
from collections.abc import Callable

from engine import events as ev
from engine.cache.pool import BlockPool, BlockTable
from engine.sequence import Chunk, Sequence

# A whole prompt in one step is quickest, but it would hold up the replies under way, and a cancel.
_BUSY_BUDGET = 512


class Scheduler:
    """First come, first served. When the pool is short, the newest running sequence gives way."""

    def __init__(
        self, pool: BlockPool, max_batch_tokens: int, max_running: int, emit: Callable[[ev.Event], None]
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._pool = pool
        self._max_batch_tokens = max_batch_tokens
        self._max_running = max_running
        self._emit = emit

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = min(self._max_batch_tokens, _BUSY_BUDGET) if self.running else self._max_batch_tokens
        while budget:
            # Running sequences go first, oldest first, so one chunk for each so far makes this their index.
            if len(chunks) == len(self.running) and not self._admit():
                break
            sequence = self.running[len(chunks)]
            table = sequence.table
            assert table is not None
            end = min(sequence.num_tokens, sequence.num_computed + budget)
            if not self._make_room(sequence, table, end):
                break
            self._pool.grow(table, end)
            chunks.append(Chunk(sequence, table, sequence.num_computed, end))
            budget -= end - sequence.num_computed
        return chunks

    def remove(self, sequence: Sequence) -> None:
        if sequence.table is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._pool.release(sequence.table)
        sequence.table = None

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = self.waiting[0]
        hit = self._pool.match(sequence.chain, sequence.num_tokens)
        # Room for the whole prompt, not only its first chunk: otherwise long prompts preempt each other.
        if not self._pool.has_room(sequence.num_tokens, hit, hit=True):
            return False
        self.running.append(self.waiting.popleft())
        sequence.num_computed = len(hit) * self._pool.block_size
        waited_ms = (time.monotonic() - sequence.arrived) * 1000
        admitted = ev.RequestAdmitted(sequence.id, sequence.num_computed, waited_ms)
        sequence.admitted = sequence.admitted or admitted
        self._emit(admitted)
        sequence.table = self._pool.acquire(sequence.id, sequence.chain, hit)
        return True

    def _make_room(self, sequence: Sequence, table: BlockTable, num_tokens: int) -> bool:
        """Preempt from the newest on, until there is room or `sequence` itself had to go."""
        while not self._pool.has_room(num_tokens, table.blocks):
            victim = self.running[-1]
            self._emit(ev.RequestPreempted(victim.id))
            # Its full blocks stay cached, so it may get most of its work back when it resumes.
            self.remove(victim)
            self.waiting.appendleft(victim)
            if victim is sequence:
                return False
        return True
