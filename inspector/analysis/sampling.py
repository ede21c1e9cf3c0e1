"""Chooses the requests of a long log that a fault is studied on."""

from array import array
from collections import Counter
from collections.abc import Sequence

from inspector.analysis.tally import Tally
from inspector.analysis.text_losses import Pattern

# With fewer requests, a fault is hard to tell from chance.
_LEAST_EACH = 100


def in_a_row(pattern: Pattern, length: int, total: int) -> range:
    """From where the pattern cost most. It begins a quarter early, as a loss shows only against what came before it."""
    step, by_part = max(3 * length // 4, 1), Counter[int]()
    for arrival, tokens in zip(pattern.arrivals, pattern.tokens, strict=True):
        by_part[arrival // step] += tokens
    end = min(max((by_part.most_common(1)[0][0] + 1) * step, length), total)
    return range(max(end - length, 0), end)


def related(patterns: Sequence[Pattern], length: int, previous: Sequence[int], tally: Tally) -> list[int]:
    """Whole conversations that have these patterns, with those that they repeat, however far apart they were sent.

    `patterns` have the dearest first. `previous` has the index of each request's previous turn, or -1.
    """
    firsts, sizes = _conversations(previous, tally)
    each = max(length // len(patterns), _LEAST_EACH)
    # By conversation, the place of arrival that it is taken from, and how many of its turns are.
    starts, turns = dict[int, int](), Counter[int]()
    for pattern in patterns[: length // _LEAST_EACH + 1]:
        room = each
        for arrival, index in zip(pattern.arrivals, pattern.relatives, strict=True):
            if room <= 0:
                break
            for at in (tally.arrival_of(index), arrival):
                if at is not None and (first := firsts[at]) not in starts:
                    starts[first], turns[first] = first if sizes[first] <= each else at, min(sizes[first], each)
                    room -= turns[first]
    chosen = []
    for at, first in enumerate(firsts):
        if turns.get(first) and at >= starts[first]:
            turns[first] -= 1
            chosen.append(at)
    return chosen


def _conversations(previous: Sequence[int], tally: Tally) -> tuple[Sequence[int], Sequence[int]]:
    """By place of arrival: where its conversation began, and the turns of the one that begins there."""
    firsts, sizes = array("q", range(len(previous))), array("q", bytes(8 * len(previous)))
    for at, index in enumerate(previous):
        if index >= 0 and (before := tally.arrival_of(index)) is not None:
            firsts[at] = firsts[before]
        sizes[firsts[at]] += 1
    return firsts, sizes
