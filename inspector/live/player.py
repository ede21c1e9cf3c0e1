"""Plays a log at a pace that a person can follow."""

from collections.abc import Sequence

from inspector.logs.request import Request

IN_FLIGHT = 3


class Player:
    def __init__(self, requests: Sequence[Request], interval: float) -> None:
        self.requests = requests
        self.played = 0
        self.paused = False
        self._interval = interval
        self._due = float("-inf")

    @property
    def finished(self) -> bool:
        return self.played == len(self.requests)

    def next_due(self, now: float, in_flight: int, awaiting_first_token: bool) -> Request | None:
        # One prefill at a time, so that a hit's first-token time does not include another prompt's miss.
        if self.paused or self.finished or now < self._due or in_flight >= IN_FLIGHT or awaiting_first_token:
            return None
        self._due = now + self._interval
        self.played += 1
        return self.requests[self.played - 1]
