"""Work that keeps its state on one worker from call to call, as a cache does from one run of requests to the next."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Generic, NamedTuple, Self, TypeVar, cast

from inspector.runtime.spool import Pack, Spool
from inspector.runtime.workers import Workers

K = TypeVar("K")
R = TypeVar("R")
# The calls that are under way while an earlier one's results are used.
_AHEAD = 3
# Takes each call's data in order. The last call has none.
Step = Callable[[bytes], R]


class _State(NamedTuple):
    run: bytes
    calls: int
    step: Step[object]


# On a worker, by each resident's name.
_states: dict[bytes, _State] = {}


class Resident(Generic[R]):
    """If its worker has lost the state, as after a restart, this process makes all calls again and goes on itself."""

    def __init__(self, workers: Workers, number: int, start: Callable[[], Step[R]]) -> None:
        """Those with different numbers are on different workers, as far as there are enough."""
        self._workers, self._number, self._start = workers, number, start
        self._name, self._sent = os.urandom(16), Spool[bytes]()
        self._local: Step[R] | None = None
        self._last: Future[R] | None = None
        # With one call at a time, none can overtake another.
        self._caller = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._caller.shutdown(wait=False, cancel_futures=True)

    def submit(self, data: bytes) -> Future[R]:
        """If a call fails, so do all later ones."""
        if self._workers.running:
            self._last = self._caller.submit(self._call, data, self._last)
        else:
            self._last, self._local = Future[R](), self._local or self._start()
            self._last.set_result(self._local(data))
        return self._last

    def _call(self, data: bytes, previous: Future[R] | None) -> R:
        if previous:
            previous.result()
        if self._local is None:
            task = partial(_step, self._workers.run, self._name, self._start, len(self._sent), data)
            if results := self._workers.call_on(self._number, task):
                self._sent.add(Pack(data, 1))
                return results[0]
            self._local = self._start()
            for earlier in self._sent.packs():
                self._local(earlier.data)
        return self._local(data)


def in_step(
    workers: Workers, starts: Sequence[Callable[[], Step[R]]], batches: Iterable[tuple[K, Sequence[bytes]]]
) -> Iterator[tuple[K | None, list[R]]]:
    """A resident for each start. A batch has what stays here and each one's data, and comes back with their results.

    The last results are those of the call without data, and come with None.
    """
    pending = deque[tuple[K | None, list[Future[R]]]]()
    with ExitStack() as stack:
        residents = [stack.enter_context(Resident(workers, number, start)) for number, start in enumerate(starts)]
        for kept, data in chain(batches, [(None, [b""] * len(starts))]):
            pending.append((kept, list(map(Resident.submit, residents, data))))
            while len(pending) > (0 if kept is None else _AHEAD):
                done, futures = pending.popleft()
                yield done, [future.result() for future in futures]


def _step(run: bytes, name: bytes, start: Callable[[], Step[R]], calls: int, data: bytes) -> list[R]:
    """Its result in a list, which is empty if this worker has not had exactly the earlier calls."""
    if not calls:
        # A cluster's worker outlives a run, and one that was interrupted has left its states behind.
        for other in [other for other, state in _states.copy().items() if state.run != run]:
            _states.pop(other, None)
    state = _states.pop(name, None) if calls else _State(run, 0, start())
    if state is None or state.calls != calls:
        return []
    result = cast(R, state.step(data))
    if data:
        _states[name] = state._replace(calls=calls + 1)
    return [result]
