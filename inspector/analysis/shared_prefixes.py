"""The prefixes that most prompts share, whatever the cache kept of them."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from msgspec import Struct

_LISTED = 5


class SharedPrefix(Struct, frozen=True):
    requests: int
    blocks: int
    # Of those, the blocks that it has in common with a shorter prefix that more prompts share.
    inherited_blocks: int
    # The first request that has it.
    example: int


def most_shared(chains: Mapping[int, Sequence[bytes]], lengths: Sequence[int]) -> list[SharedPrefix]:
    """Of each request's first `lengths` keys. Ranked by the blocks that each saves beyond the prefix it extends."""
    times = Counter(chain.from_iterable(keys[:length] for keys, length in zip(chains.values(), lengths, strict=True)))
    # Blocks with one count form a run, which ends where some prompt parts from the rest. Counts only fall.
    runs: dict[bytes, SharedPrefix] = {}
    for (request, keys), length in zip(chains.items(), lengths, strict=True):
        start = 0
        while start < length and (count := times[keys[start]]) > 1:
            if keys[start] not in runs:
                end = bisect_right(keys, -count, start, length, key=lambda key: -times[key])
                runs[keys[start]] = SharedPrefix(count, end, start, request)
            start = runs[keys[start]].blocks
    return heapq.nlargest(_LISTED, runs.values(), key=lambda p: (p.blocks - p.inherited_blocks) * (p.requests - 1))
