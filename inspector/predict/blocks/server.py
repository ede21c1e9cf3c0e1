"""One replica with no model behind it. The replay of a log, `watch --no-model` and the proxy all predict with it."""

import sys
from collections.abc import Callable
from typing import Generic

from engine.cache.kinds import SGLANG_PASS_TOKENS
from engine.cache.protocol import Emit, Listener, make_cache
from engine.cache.spec import CacheSpec
from engine.scheduler import Limits, S, Scheduler


class SimulatedServer(Generic[S]):
    """A clock either steps its scheduler, or says when each request begins, how far it has come, and when it ends."""

    def __init__(
        self,
        spec: CacheSpec,
        on_admit: Callable[[S], None],
        emit: Emit | None = None,
        listener: Listener | None = None,
        *,
        in_runs: bool = False,
    ) -> None:
        self.cache = make_cache(spec, emit, listener, in_runs=in_runs)
        budget = spec.max_num_batched_tokens or sys.maxsize
        self.scheduler = Scheduler(self.cache, Limits(spec.max_num_seqs or sys.maxsize, budget, budget), emit, on_admit)

    def begin(self, sequence: S) -> None:
        """It waits if running requests hold the room that it needs. It must fit in the empty cache."""
        self.scheduler.add(sequence)
        self._prefill()

    def end_pass(self, sequence: S) -> None:
        sequence.is_in_pass = False
        self.scheduler.store_prompts()

    def decode(self, sequence: S, num_tokens: int) -> None:
        """A running request's reply has come this far. Short of room it preempts the newest, which may be itself."""
        while sequence.table and sequence.num_computed == sequence.num_tokens:
            busy_step = sequence.num_computed + self.cache.idle_steps(sequence.table)
            if busy_step >= num_tokens:
                return
            # What a window or a state leaves behind depends on each step. Other caches can take the reply at once.
            if self.cache.spec.is_hybrid:
                self._extend(sequence, busy_step, busy_step + 1)
            else:
                self._extend(sequence, sequence.num_computed, num_tokens)

    def end(self, sequence: S, total_tokens: int) -> None:
        """`total_tokens` counts its reply, which its chain must have too. A reply stops where the cache does."""
        total_tokens = self.cache.spec.fitting(total_tokens)
        self._resume(sequence)
        self.end_pass(sequence)
        while sequence.num_computed < total_tokens:
            self.decode(sequence, total_tokens)
            if sequence.table and sequence.num_computed < total_tokens:
                start = total_tokens - 1 if self.cache.spec.is_hybrid else sequence.num_computed
                self._extend(sequence, start, total_tokens)
            self._resume(sequence)
        self._leave(sequence, finished=True)

    def abort(self, sequence: S) -> None:
        """The real server refused it after all, so what it stored is taken back."""
        if sequence.table:
            self.cache.discard(sequence.table, sequence.cached_tokens)
        self._leave(sequence, finished=False)

    def _extend(self, sequence: S, start: int, end: int) -> None:
        sequence.num_computed, sequence.num_tokens = start, end
        if self.scheduler.make_room(sequence, end):
            self.scheduler.advance(sequence, end)

    def _prefill(self) -> None:
        """Step for as long as a prompt is under way or a waiting request gets in."""
        scheduler = self.scheduler
        while (chunks := scheduler.schedule()) and self.cache.spec.max_num_batched_tokens:
            if not scheduler.waiting and all(chunk.samples for chunk in chunks):
                break
        if scheduler.unstored:
            self._end_early_passes()

    def _end_early_passes(self) -> None:
        """Two passes are under way at most. So in a burst that takes more, the later requests hit the first ones."""
        room = 2 * (self.cache.spec.max_num_batched_tokens or SGLANG_PASS_TOKENS)
        for sequence in reversed(self.scheduler.unstored):
            room -= sequence.prompt_tokens - sequence.cached_tokens
            sequence.is_in_pass &= room > 0
        self.scheduler.store_prompts()

    def _resume(self, sequence: S) -> None:
        """The real server has answered it, so where ours has no room, the oldest running requests give way."""
        scheduler = self.scheduler
        if sequence.table is None and sequence not in scheduler.waiting:
            scheduler.add(sequence)
        while sequence.table is None or sequence.num_computed < sequence.num_tokens:
            if not scheduler.schedule() and scheduler.running:
                # It does not queue again until its own end, or it would take the room straight back.
                scheduler.preempt(next(iter(scheduler.running)))
                if sequence.table is None and sequence not in scheduler.waiting:
                    scheduler.add(sequence)

    def _leave(self, sequence: S, *, finished: bool) -> None:
        self.scheduler.remove(sequence, finished=finished)
        if self.scheduler.waiting:
            self._prefill()
