"""What hosted and reported caches share: they take whole calls, one after another."""

import heapq
import math
from abc import ABC, abstractmethod
from itertools import count

from engine import events as ev
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, Emit, Finished
from inspector.prompts.prices import Counts


class InOrderPredictor(ABC):
    """Only a call's usage gives the size of what it wrote, so each call waits until all earlier ones are answered."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._order, self._arrivals = emit, count(), count()
        # The times of the calls that are under way, by index; and the answered calls that wait, earliest first.
        self._open: dict[int, float] = {}
        self._answered: list[tuple[float, int, KeyedRequest]] = []

    @abstractmethod
    def serve(self, keyed: KeyedRequest) -> tuple[Counts, ev.CallServed]: ...

    def begin(self, keyed: KeyedRequest) -> None:
        self._open[keyed.prompt.index] = keyed.prompt.request.time or 0

    def end(self, keyed: KeyedRequest) -> None:
        self.abort(keyed.prompt.index)
        time = keyed.prompt.request.time
        heapq.heappush(self._answered, (math.inf if time is None else time, next(self._order), keyed))
        if time is None:
            self.run_until(math.inf)

    def abort(self, index: int) -> None:
        self._open.pop(index, None)

    def run_until(self, time: float) -> None:
        time = min([time, *self._open.values()])
        while self._answered and self._answered[0][0] <= time:
            keyed, arrival = heapq.heappop(self._answered)[2], next(self._arrivals)
            counts, call = self.serve(keyed)
            self._emit(Admitted(keyed, counts, arrival, call=call))
            self._emit(Finished(keyed, arrival))

    def clear(self, replica: str | None = None, *, restarted: bool = False) -> None:
        """No provider lets a client reset its cache."""
        return

    def would_hit(self, keyed: KeyedRequest) -> int:
        return 0
