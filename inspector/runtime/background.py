"""Work that takes longer than a frame. Its last result stays on show until the next is ready."""

import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

# Cleared while a key is answered. A busy thread would take half of the interpreter, and three would take most of it.
may_work = threading.Event()
may_work.set()
_THREAD_NAME = "background"


def giving_way(items: Iterable[T]) -> Iterable[T]:
    """For a long loop that a `Threaded` task may be running: there, each turn waits until it may work."""
    is_background = threading.current_thread().name == _THREAD_NAME
    return (item for item in items if may_work.wait()) if is_background else items


class Sliced(Generic[T]):
    """A generator, run a little on each tick. For work that would hold the interpreter's lock on a thread."""

    def __init__(self, initial: T) -> None:
        self.result = initial
        # Names the inputs that the result was made from.
        self.key: Hashable = None
        self._running: tuple[Hashable, Generator[None, None, T]] | None = None
        self._wanted: tuple[Hashable, Callable[[], Generator[None, None, T]]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._running or self._wanted)

    def want(self, key: Hashable, start: Callable[[], Generator[None, None, T]]) -> None:
        """Asks for the result for `key`. A run in progress ends first, or a busy view would never get a result."""
        self._wanted = None if key == (self._running[0] if self._running else self.key) else (key, start)

    def stop(self) -> None:
        self._running = self._wanted = None

    def advance(self, deadline: float) -> bool:
        """Returns whether there is a new result."""
        if self._wanted and not self._running:
            self._running, self._wanted = (self._wanted[0], self._wanted[1]()), None
        if not self._running:
            return False
        key, steps = self._running
        try:
            next(steps)
            while time.monotonic() < deadline:
                next(steps)
        except StopIteration as done:
            self.key, self.result, self._running = key, done.value, None
            return True
        return False


class Threaded(Generic[T]):
    """A function, run on a thread, one at a time. After each run it rests for `rest` times the run's duration.

    The rest ends early once the same key has been wanted for a tenth of it, as the traffic has then paused.
    """

    def __init__(self, initial: T, rest: int = 1) -> None:
        self.result = initial
        self.key: Hashable = None
        self._rest = rest
        self._running: Hashable = None
        self._wanted: tuple[Hashable, Callable[[], Callable[[], T]]] | None = None
        self._done: tuple[T] | Exception | None = None
        self._rested_at = self._rest_seconds = self._wanted_since = 0.0

    @property
    def busy(self) -> bool:
        return self._running is not None or self._wanted is not None

    def want(self, key: Hashable, prepare: Callable[[], Callable[[], T]]) -> None:
        """When its turn comes, `prepare` copies the inputs on the caller's thread, and returns the work to run."""
        if not self._wanted or self._wanted[0] != key:
            self._wanted_since = time.monotonic()
        self._wanted = None if key == (self.key if self._running is None else self._running) else (key, prepare)

    def stop(self) -> None:
        self._wanted = None

    def advance(self, deadline: float) -> bool:
        if done := self._done:
            if isinstance(done, Exception):
                raise done
            self.key, self.result, self._running, self._done = self._running, done[0], None, None
            return True
        due = min(self._rested_at, self._wanted_since + self._rest_seconds / 10)
        if self._wanted and self._running is None and time.monotonic() >= due:
            (self._running, prepare), self._wanted = self._wanted, None
            threading.Thread(target=self._run, args=(prepare(),), name=_THREAD_NAME, daemon=True).start()
        return False

    def _run(self, work: Callable[[], T]) -> None:
        started = time.monotonic()
        try:
            done: tuple[T] | Exception = (work(),)
        except Exception as error:
            done = error
        self._rest_seconds = self._rest * (time.monotonic() - started)
        self._rested_at = time.monotonic() + self._rest_seconds
        self._done = done
