"""What the user should know about a log, with how many requests each point concerns."""

from collections import Counter
from collections.abc import Iterable, Sequence

from inspector.logs.request import Caveat, Place, Request, Skipped
from inspector.runtime.wording import count


def skipped_text(skipped: Sequence[Skipped], number: int) -> str:
    """`number` counts those that are not listed too."""
    return f"Skipped {count(number, 'record')}. {skipped[0].place}: {skipped[0].reason}"


class Notes:
    def __init__(self) -> None:
        self.counts: Counter[Caveat] = Counter()
        self._first: dict[Caveat, Place] = {}
        self._taken = 0

    def add(self, caveat: Caveat, place: Place) -> None:
        self.counts[caveat] += 1
        self._first.setdefault(caveat, place)

    def absorb(self, later: "Notes") -> None:
        self.counts.update(later.counts)
        self._first = later._first | self._first

    def add_all(self, requests: Iterable[Request]) -> None:
        for request in requests:
            for caveat in request.caveats:
                self.add(caveat, request.place)

    @property
    def num_partial(self) -> int:
        """An upper bound: a request with several such caveats is counted for each."""
        return sum(requests for caveat, requests in self.counts.items() if caveat.partial)

    def take_new(self) -> list[str]:
        """The caveats that no earlier call has returned, for a log that is still coming."""
        new = [caveat.text for caveat in list(self.counts)[self._taken :]]
        self._taken += len(new)
        return new

    @property
    def estimated(self) -> bool:
        return any(caveat.estimate for caveat in self.counts)

    def warnings(self) -> list[str]:
        return [
            f"{count(requests, 'request')} (first: {self._first[caveat]}). {caveat.text}"
            for caveat, requests in self.counts.most_common()
        ]
