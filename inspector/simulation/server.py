"""One replica with no model behind it. The replay of a log, `watch --no-model` and the proxy all predict with it."""

from collections.abc import Callable
from typing import Generic

from engine.cache.protocol import Emit, OnEvict, make_cache
from engine.cache.spec import CacheSpec
from engine.scheduler import S, Scheduler


class SimulatedServer(Generic[S]):
    """A request takes its prompt's blocks when it begins, and its reply's when it ends."""

    def __init__(
        self, spec: CacheSpec, on_admit: Callable[[S], None], emit: Emit | None = None, on_evict: OnEvict | None = None
    ) -> None:
        self.cache = make_cache(spec, emit, on_evict)
        self._scheduler = Scheduler(self.cache, emit=emit, on_admit=on_admit)

    def begin(self, sequence: S) -> None:
        """It waits if running requests hold the room that it needs. It must fit in the empty cache."""
        self._scheduler.add(sequence)
        self._scheduler.schedule()

    def end(self, sequence: S, total_tokens: int) -> None:
        """`total_tokens` counts its reply, which its chain must have too. A reply stops where the cache does."""
        self._compute(sequence)
        if total_tokens > sequence.num_tokens:
            sequence.num_tokens = self.cache.spec.fitting(total_tokens)
            self._compute(sequence)
        self._leave(sequence)

    def abort(self, sequence: S) -> None:
        """The real server refused it after all, so what it stored is taken back."""
        if sequence.table:
            self.cache.discard(sequence.table, sequence.cached_tokens)
        self._leave(sequence)

    def _compute(self, sequence: S) -> None:
        """The real server has answered it, so where ours has no room, the oldest running requests give way."""
        scheduler = self._scheduler
        if sequence.table is None and sequence not in scheduler.waiting:
            scheduler.add(sequence)
        while sequence.table is None or sequence.num_computed < sequence.num_tokens:
            if not scheduler.schedule():
                # It does not queue again until its own end, or it would take the room straight back.
                scheduler.preempt(next(iter(scheduler.running)))

    def _leave(self, sequence: S) -> None:
        self._scheduler.remove(sequence)
        if self._scheduler.waiting:
            self._scheduler.schedule()
