"""The prefixes that several caches hold."""

import heapq
from collections.abc import Generator, Sequence

from msgspec import Struct

from engine import events as ev
from inspector.view.blocks import Block

_SLICE = 2000
_LISTED = 20


class Duplicate(Struct, frozen=True):
    """A run of blocks that the same caches all hold."""

    first: ev.CachedBlock
    blocks: int
    caches: tuple[int, ...]


class Duplicates(Struct, frozen=True):
    # Those that take the most room first.
    runs: Sequence[Duplicate] = ()
    distinct_blocks: int = 0
    # Copies of a block beyond the first cache that has it.
    extra_copies: int = 0


def find(pools: Sequence[Sequence[Block]]) -> Generator[None, None, Duplicates]:
    # For each key, a bit for each pool that has it.
    holders: dict[bytes, int] = {}
    shared: dict[bytes, ev.CachedBlock] = {}
    for number, pool in enumerate(pools):
        for start in range(0, len(pool), _SLICE):
            for content in filter(None, (block.content for block in pool[start : start + _SLICE])):
                holders[content.key] = holders.get(content.key, 0) | 1 << number
                if holders[content.key] != 1 << number:
                    shared[content.key] = content
            yield
    first_of: dict[bytes, bytes] = {}
    lengths: dict[bytes, int] = {}
    for done, content in enumerate(sorted(shared.values(), key=lambda content: content.position), 1):
        goes_on = content.parent in first_of and holders[content.parent] == holders[content.key]
        first = first_of[content.key] = first_of[content.parent] if goes_on else content.key
        lengths[first] = lengths.get(first, 0) + 1
        if not done % _SLICE:
            yield
    extra = {key: blocks * (holders[key].bit_count() - 1) for key, blocks in lengths.items()}
    runs = [
        Duplicate(shared[key], lengths[key], tuple(n for n in range(len(pools)) if holders[key] >> n & 1))
        for key in heapq.nlargest(_LISTED, extra, key=extra.__getitem__)
    ]
    return Duplicates(runs, len(holders), sum(extra.values()))


def at_once(pools: Sequence[Sequence[Block]]) -> Duplicates:
    steps = find(pools)
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
