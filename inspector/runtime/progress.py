"""Progress messages for a long task."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from inspector.runtime.wording import duration

T = TypeVar("T")
Progress = Callable[[str], None]

_EVERY_SECONDS = 0.25


def quiet(_: str) -> None:
    """Shows no progress."""


class Meter:
    """Shows a stage with its rate and the time left."""

    def __init__(self, progress: Progress, stage: str, unit: str = "requests") -> None:
        self._progress, self._stage, self._unit = progress, stage, unit
        self._started = self._last_update = time.monotonic()
        progress(stage)

    def at(self, done: int, share: float | None) -> None:
        """`share` is None where the whole is unknown."""
        if (now := time.monotonic()) - self._last_update < _EVERY_SECONDS:
            return
        self._last_update, seconds = now, now - self._started
        rate = done / seconds
        decimals = 1 if rate < 10 else 0
        left = f", {share:.0%} done, {duration(seconds / share - seconds)} left" if share else ""
        self._progress(f"{self._stage}: {done:,} {self._unit}, {rate:,.{decimals}f} a second{left}")

    def over(self, items: Iterable[T], total: int) -> Iterator[T]:
        for done, item in enumerate(items):
            if time.monotonic() - self._last_update >= _EVERY_SECONDS:
                self.at(done, done / total)
            yield item
