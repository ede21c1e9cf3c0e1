"""Says when each request of a log ends: at its logged time, or else before the next one begins."""

import heapq
import math
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

from inspector.logs.request import Request

T = TypeVar("T")


class LoggedClock(Generic[T]):
    def __init__(self) -> None:
        self._ends: list[tuple[float, int, T]] = []
        self._order = count()

    def start(self, request: Request, running: T) -> None:
        end = -math.inf if request.time is None or request.duration is None else request.time + request.duration
        heapq.heappush(self._ends, (end, next(self._order), running))

    def ended_by(self, time: float | None) -> Iterator[T]:
        """In the order they ended. With no time, only those whose end is not logged."""
        while self._ends and self._ends[0][0] <= (-math.inf if time is None else time):
            yield heapq.heappop(self._ends)[2]
