"""What the user should know about a log, with how many requests each point concerns."""

from collections import Counter

from inspector.logs.request import Caveat, Place
from inspector.wording import count


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[Caveat] = Counter()
        self._first: dict[Caveat, Place] = {}

    def add(self, caveat: Caveat, place: Place) -> None:
        self.counts[caveat] += 1
        self._first.setdefault(caveat, place)

    @property
    def estimated(self) -> bool:
        return any(caveat.estimate for caveat in self.counts)

    def warnings(self) -> list[str]:
        return [
            f"{count(requests, 'request')} (first: {self._first[caveat]}). {caveat.text}"
            for caveat, requests in self.counts.most_common()
        ]
