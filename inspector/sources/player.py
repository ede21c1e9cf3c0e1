"""Plays a log at a pace that a person can follow."""

from collections.abc import Sequence

from inspector.logs.request import Request

# A player that has fallen further behind than this does not rush to catch up.
_CATCH_UP_SECONDS = 0.25


class Player:
    def __init__(self, requests: Sequence[Request], interval: float) -> None:
        self.requests = requests
        self.played = 0
        self.held = False
        self._interval = interval
        self._due = float("-inf")

    @property
    def finished(self) -> bool:
        return self.played == len(self.requests)

    def log_time(self, now: float) -> float | None:
        """The log's clock, which runs from each request's time to the next one's while that is awaited."""
        last = self.requests[self.played - 1].time if self.played else None
        if last is None or self.held or self.finished or not self._interval:
            return last
        waited = min(max(1 - (self._due - now) / self._interval, 0), 1)
        return last + waited * ((self.requests[self.played].time or last) - last)

    def next_due(self, now: float) -> Request | None:
        if self.held or self.finished or now < self._due:
            return None
        self._due = (self._due if now - self._due < _CATCH_UP_SECONDS else now) + self._interval
        self.played += 1
        return self.requests[self.played - 1]
