"""Block keys that come in runs, so that a replay works on a few runs of a prompt and not on each of its blocks.

A replay only compares keys, so they need not be hashes. It numbers the branches of its log's prefix tree, and a block's
key is made of its branch's number and its position in the prompt.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

# More than any position. It is a prime, as a dict would be slow on keys that differ only in their high bits.
_STRIDE = 2_654_435_761
_END = itemgetter(2)

# A branch, and the positions `start:end` on it. Every prompt that reaches a branch enters it at the same position.
Run = tuple[int, int, int]


class KeyRuns(Sequence[int]):
    __slots__ = ("_length", "runs")

    def __init__(self, runs: list[Run]) -> None:
        """Indexing and `len` need runs that begin at position 0 and have no gaps. Iteration takes any."""
        self.runs = runs
        self._length = runs[-1][2] if runs else 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(keys_in, self.runs))

    def __getitem__(self, at: Any) -> Any:
        if type(at) is slice:
            runs = self.within(*at.indices(self._length)[:2])
            return keys_in(runs[0]) if len(runs) == 1 else list(chain.from_iterable(map(keys_in, runs)))
        at += self._length if at < 0 else 0
        return self.runs[bisect_right(self.runs, at, key=_END)][0] * _STRIDE + at

    def shared_with(self, other: "KeyRuns") -> int:
        """The length of their common prefix."""
        end = 0
        for (branch, start, end), (other_branch, _, other_end) in zip(self.runs, other.runs, strict=False):
            if branch != other_branch:
                return start
            if end != other_end:
                return min(end, other_end)
        return end

    def within(self, first: int, last: int) -> list[Run]:
        """The parts of its runs at the positions `first:last`."""
        return [
            (branch, start if start > first else first, end if end < last else last)
            for branch, start, end in (self.runs if first < last else ())
            if start < last and end > first
        ]


def key_at(branch: int, position: int) -> int:
    return branch * _STRIDE + position


def place_of(key: int) -> tuple[int, int]:
    """Its branch and position."""
    return divmod(key, _STRIDE)


def keys_in(run: Run) -> range:
    branch, start, end = run
    return range(branch * _STRIDE + start, branch * _STRIDE + end)


def runs_among(keys: Collection[int]) -> Iterator[Run]:
    """These keys, which may be in any order, as runs."""
    if isinstance(keys, KeyRuns):
        yield from keys.runs
        return
    if isinstance(keys, range):
        edges = [keys.start, keys.stop] if keys else []
    else:
        edges = []
        for key in sorted(keys):
            if edges and key <= edges[-1]:
                edges[-1] = key + 1
            else:
                edges += key, key + 1
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        branch, start = divmod(first, _STRIDE)
        yield branch, start, start + stop - first


class Reach:
    """A set of keys that has every prefix of its members, so it stores only how far it reaches on each branch."""

    __slots__ = ("ends",)

    def __init__(self) -> None:
        self.ends: dict[int, int] = {}

    def shared(self, keys: KeyRuns) -> int:
        """How many of the leading keys it holds."""
        for branch, start, end in keys.runs:
            if (reached := self.ends.get(branch, start)) < end:
                return reached
        return len(keys)

    def add(self, keys: KeyRuns, count: int) -> None:
        """Add the first `count` keys."""
        ends = self.ends
        for branch, start, end in keys.runs:
            if start >= count:
                return
            if (end := end if end < count else count) > ends.get(branch, 0):
                ends[branch] = end
