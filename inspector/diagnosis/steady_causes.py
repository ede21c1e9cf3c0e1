"""In a long log, reuses the cause of a break that keeps recurring. The diagnoser still counts each request's loss."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from cachebox import LRUCache

from inspector.diagnosis.compare import WeightedCause

# After 32 breaks in a row with the same cause at the same place, only some are compared again: one in 16 at first,
# and fewer as the streak grows.
_STEADY, _LEAST_GAP, _MOST_GAP = 32, 16, 128
_MOST_PLACES = 4096


@dataclass(slots=True)
class _Streak:
    causes: list[WeightedCause]
    length: int = 1
    # The length at which a break is compared again.
    due: int = 1


class SteadyCauses:
    def __init__(self, wanted: int | None) -> None:
        """The request with the index `wanted` is always compared, as its evidence will be shown."""
        self.has_assumed = False
        self._wanted = wanted
        self._streaks: LRUCache[Hashable, _Streak] = LRUCache(_MOST_PLACES)

    def at(self, place: Hashable, index: int, compare: Callable[[], list[WeightedCause]]) -> list[WeightedCause]:
        """`place` has all that is known of a break before its texts are compared."""
        streak = self._streaks.get(place)
        if streak and streak.length < streak.due:
            streak.length += 1
            self.has_assumed = True
            return compare() if index == self._wanted else streak.causes
        causes = compare()
        if streak and _faults_in(causes) == _faults_in(streak.causes):
            streak.causes, streak.length = causes, streak.length + 1
            if streak.length >= _STEADY:
                streak.due = streak.length + min(max(streak.length // 2, _LEAST_GAP), _MOST_GAP)
        else:
            self._streaks[place] = _Streak(causes)
        return causes


def _faults_in(causes: list[WeightedCause]) -> list[tuple[str, str, bool]]:
    return [(cause.mechanism or cause.kind, cause.where, cause.trims) for cause, _ in causes]
