"""Which requests of a long log make up an excerpt, as places of arrival."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

from inspector.analysis.history import History
from inspector.analysis.text_losses import LossSeries

# An excerpt has this many requests, or as many as have about this many tokens.
_EXCERPT_REQUESTS, _EXCERPT_TOKENS = 4000, 20_000_000
# With fewer requests, a fault is hard to tell from chance.
_LEAST_EACH = 100


def _length(history: History) -> int:
    return min(_EXCERPT_REQUESTS, _EXCERPT_TOKENS * len(history) // history.sums.prompt_tokens + 1)


def in_a_row(losses: Iterable[tuple[int, int]], history: History) -> range:
    """From where these places of arrival lost most. It begins a quarter early, as a loss needs what came before it."""
    length = _length(history)
    step, by_part = max(3 * length // 4, 1), Counter({0: 0})
    for arrival, tokens in losses:
        by_part[arrival // step] += tokens
    end = min(max((by_part.most_common(1)[0][0] + 1) * step, length), len(history))
    return range(max(end - length, 0), end)


def related(every: Sequence[LossSeries], history: History) -> list[int]:
    """Whole conversations that have these losses, with those that they repeat, however far apart they were sent.

    `every` has the dearest series first.
    """
    (firsts, sizes), length = _conversations(history), _length(history)
    each = max(length // len(every), _LEAST_EACH)
    # By conversation, the place of arrival that it is taken from, and how many of its turns are.
    starts, turns = dict[int, int](), Counter[int]()
    for series in every[: length // _LEAST_EACH + 1]:
        room = each
        for arrival, index in zip(series.arrivals, series.relatives, strict=True):
            if room <= 0:
                break
            for at in (history.arrival_of(index), arrival):
                if at is not None and (first := firsts[at]) not in starts:
                    starts[first], turns[first] = first if sizes[first] <= each else at, min(sizes[first], each)
                    room -= turns[first]
    chosen = []
    for at, first in enumerate(firsts):
        if turns.get(first) and at >= starts[first]:
            turns[first] -= 1
            chosen.append(at)
    return chosen


def _conversations(history: History) -> tuple[Sequence[int], Sequence[int]]:
    """By place of arrival: where its conversation began, and the turns of the one that begins there."""
    previous = history.text_losses.previous
    firsts, sizes = array("q", range(len(previous))), array("q", bytes(8 * len(previous)))
    for at, index in enumerate(previous):
        if index >= 0 and (before := history.arrival_of(index)) is not None:
            firsts[at] = firsts[before]
        sizes[firsts[at]] += 1
    return firsts, sizes
