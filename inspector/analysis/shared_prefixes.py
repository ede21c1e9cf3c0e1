"""The prefixes that most prompts share, whatever the cache kept of them."""

import heapq
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, repeat, takewhile
from operator import itemgetter

from msgspec import Struct

from engine.cache.runs import KeyRuns, key_at, place_of
from inspector.predict.keys import KeyedRequest

_LISTED = 5
_NONE_YET, _COUNTED = -1, -2
# Blocks in a row that the same prompts have: how many prompts, the positions `start:end`, and the last key.
Stretch = tuple[int, int, int, int]


class SharedPrefix(Struct, frozen=True):
    requests: int
    blocks: int
    # Of those, the blocks that it has in common with a shorter prefix that more prompts share.
    inherited_blocks: int
    # The first request that has it.
    example: int


class PrefixCounter:
    def __init__(self) -> None:
        # By key, the prompts that leave its branch there. Most branches may have one prompt, and share nothing. So the
        # first to leave a branch is only noted, with the key before that branch, and counted once a second one comes.
        self._leaving, self._entries, self._firsts = Counter[int](), array("q"), array("q")

    def add(self, keys: KeyRuns, prompt_blocks: int) -> None:
        leaving, entries, firsts, before = self._leaving, self._entries, self._firsts, -1
        for branch, _, end in keys.runs if len(keys) == prompt_blocks else keys.within(0, prompt_blocks):
            if branch >= len(firsts):
                for known in (entries, firsts):
                    known.extend(repeat(_NONE_YET, branch + 1024 - len(known)))
            entries[branch], before, first = before, key_at(branch, end - 1), firsts[branch]
            firsts[branch] = before if first == _NONE_YET else _COUNTED
            for key in () if first == _NONE_YET else (before,) if first == _COUNTED else (first, before):
                leaving[key] = leaving.get(key, 0) + 1

    def best(self) -> list[Stretch]:
        """Many may save the same, and of those the earliest are listed. So more are taken than will be."""
        best = heapq.nlargest(_LISTED**3, _stretches(self._leaving, self._entries), key=lambda s: (_saved(s), -s[3]))
        return [stretch for stretch in best if _saved(stretch) >= _saved(best[:_LISTED][-1])]


def _saved(stretch: Stretch) -> int:
    requests, start, end, _ = stretch
    return (end - start) * (requests - 1)


def most_shared(best: list[Stretch], prompts: Iterable[KeyedRequest], block_size: int) -> list[SharedPrefix]:
    """Ranked by the blocks that each saves beyond the prefix it extends. `prompts` is read for their examples."""
    unfound, found = dict[int, list[Stretch]](), list[SharedPrefix]()
    for stretch in sorted(best, key=itemgetter(1), reverse=True):
        unfound.setdefault(place_of(stretch[3])[0], []).append(stretch)
    for keyed in takewhile(lambda _: len(found) < len(best), prompts):
        for branch, _, end in keyed.keys(block_size).within(0, keyed.prompt.num_tokens // block_size):
            while unfound.get(branch) and unfound[branch][-1][2] <= end:
                requests, start, stop, _ = unfound[branch].pop()
                found.append(SharedPrefix(requests, stop, start, keyed.prompt.index))
    return heapq.nlargest(_LISTED, found, key=lambda one: (one.blocks - one.inherited_blocks) * (one.requests - 1))


def _stretches(leaving: Counter[int], entries: Sequence[int]) -> Iterator[Stretch]:
    """Visits children before parents, so that each count includes its subtree."""
    keys, requests = sorted(leaving, reverse=True), 0
    # By the key before it, a stretch that all who left there went on with.
    onward: dict[int, Stretch] = {}
    for key, lower in pairwise(chain(keys, [-1])):
        branch, position = place_of(key)
        requests += leaving[key]
        is_first = place_of(lower)[0] != branch
        before = entries[branch] if is_first else lower
        start, end, last = place_of(before)[1] + 1 if before >= 0 else 0, position + 1, key
        if (following := onward.pop(key, None)) and following[0] == requests:
            end, last = following[2:]
        elif following:
            yield following
        if requests > 1 and is_first and leaving.get(before) == requests:
            onward[before] = requests, start, end, last
        elif requests > 1:
            yield requests, start, end, last
        if is_first:
            requests = 0
