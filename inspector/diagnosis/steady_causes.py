"""In a long log, reuses the cause of a break that keeps recurring. The diagnoser still counts each request's loss."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from cachebox import LRUCache

from inspector.diagnosis.compare import Weighted

# After so many breaks in a row with one cause at one place, only one in so many is named anew.
_STEADY, _ONE_IN = 32, 16
_MOST_PLACES = 4096


@dataclass(slots=True)
class _Streak:
    named: list[Weighted]
    length: int = 1


class SteadyCauses:
    def __init__(self, wanted: int | None) -> None:
        """The request of the index `wanted` is always named itself, as its evidence will be shown."""
        self.has_assumed = False
        self._wanted = wanted
        self._streaks: LRUCache[Hashable, _Streak] = LRUCache(_MOST_PLACES)

    def at(self, place: Hashable, index: int, name: Callable[[], list[Weighted]]) -> list[Weighted]:
        """`place` has all that is known of a break before its texts are compared."""
        streak = self._streaks.get(place)
        if streak and streak.length >= _STEADY and streak.length % _ONE_IN:
            streak.length += 1
            self.has_assumed = True
            return name() if index == self._wanted else streak.named
        named = name()
        if streak and _faults_in(named) == _faults_in(streak.named):
            streak.named, streak.length = named, streak.length + 1
        else:
            self._streaks[place] = _Streak(named)
        return named


def _faults_in(named: list[Weighted]) -> list[tuple[str, str, bool]]:
    return [(cause.mechanism or cause.kind, cause.where, cause.trims) for cause, _ in named]
