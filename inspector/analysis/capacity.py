"""The hit rate against the cache's size.

An LRU cache of any size holds the top of one stack of blocks. So one pass that notes how deep each hit lay gives
the rate at every size (Mattson's method). Any other cache, and any busy server, is replayed at several sizes.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate, groupby, repeat
from math import isqrt, sqrt

from msgspec import Struct

from engine.cache.keys import matchable_blocks
from inspector.analysis.replays import Replays
from inspector.analysis.sizes import Blocks, sizes_of
from inspector.logs.request import overlap
from inspector.simulation.jobs import Job

ENOUGH = 0.95
_POINTS = 10
# Where each point takes a slow replay: about how many lead up to the ceiling, and how many narrow down ENOUGH.
_REPLAYED_POINTS, _HALVINGS = 4, 3


class Capacity(Struct, frozen=True):
    # What its sizes count.
    sizes: Blocks
    # Each size, and the rate there. From the smallest cache that takes every request.
    curve: list[tuple[int, float]]
    ceiling: float
    # The smallest sizes that were found to reach ENOUGH of the ceiling, and all of it.
    enough: int
    all: int


class _Stack:
    """Blocks lie in layers, one for each request that last used them."""

    def __init__(self, layers: int) -> None:
        # Sizes are summed by groups too. Two sums in C are quicker than a walk up a tree, even for millions of layers.
        self._group = isqrt(layers) + 1
        self._sizes, self._group_sizes = [0] * layers, [0] * self._group
        # How many blocks have been taken off the top of each layer. A hit always takes a request's first ones.
        self._taken: list[int] = []
        self._layer_of: dict[bytes, int] = {}
        # The empty block that the last request's partial one left behind.
        self._spare = 0

    def serve(self, job: Job, block_size: int, empty_first: bool, depths: list[tuple[int, int]]) -> None:
        keys, layer_of, taken = job.chain.keys, self._layer_of, self._taken
        position, deepest, moves = 0, 0, []
        # Whoever used a block used those before it, so a layer's blocks stand together in a chain.
        for layer, run in groupby(map(layer_of.get, keys[: matchable_blocks(job.prompt.num_tokens, block_size)])):
            if layer is None:
                break
            count = len(list(run))
            first = max(self._above(layer) + max(position - taken[layer], 0) + self._spare, deepest)
            deepest = first + count
            depths.append((first, deepest))
            position += count
            moves.append((layer, count, position))
        for layer, count, end in moves:
            self._add(layer, -count)
            taken[layer] = end
        partial = int(job.total_tokens % block_size > 0)
        self._spare = partial if empty_first else 0
        # A block that is computed again leaves its old copy where it lay, as the pool does.
        self._add(len(self._taken), len(keys) + (0 if empty_first else partial))
        layer_of.update(zip(keys, repeat(len(self._taken))))
        self._taken.append(0)

    def _add(self, layer: int, blocks: int) -> None:
        self._sizes[layer] += blocks
        self._group_sizes[layer // self._group] += blocks

    def _above(self, layer: int) -> int:
        following, newest = layer // self._group + 1, len(self._taken)
        in_group = sum(self._sizes[layer + 1 : min(following * self._group, newest)])
        return in_group + sum(self._group_sizes[following : newest // self._group + 1])


class _Excess:
    def __init__(self, depths: list[int]) -> None:
        self._depths = sorted(depths)
        self._sums = [0, *accumulate(self._depths)]

    def under(self, size: int) -> int:
        """By how much `size` exceeds the depths that it does exceed, in all."""
        count = bisect_right(self._depths, size)
        return count * size - self._sums[count]


def capacity(replays: Replays) -> Capacity:
    jobs, deployment = replays.jobs, replays.deployment
    cache, sizes = deployment.cache, sizes_of(deployment, max(job.total_tokens for job in jobs))
    if cache.slots:
        return _replayed(replays, sizes, sizes.least)
    stacks = {replica: _Stack(count) for replica, count in Counter(r.replica for r in replays.reports).items()}
    # Each run of hits lay below its first depth, and down to its last.
    found: list[tuple[int, int]] = []
    for job, report in zip(jobs, replays.reports, strict=True):
        stacks[report.replica].serve(job, cache.block_size, cache.kind.reuses_empty_first, found)
    least = sizes.least
    most = max([least, *(bottom for _, bottom in found)])
    if cache.is_hybrid or deployment.step_ms or overlap(job.prompt.request for job in jobs):
        return _replayed(replays, sizes, most)
    tops, bottoms = (_Excess([run[end] for run in found]) for end in (0, 1))
    tokens = replays.now.prompt_tokens
    ceiling = sum(bottom - top for top, bottom in found) * cache.block_size / tokens

    def rate_at(blocks: int) -> float:
        if cache.kind.block_lru:
            return (tops.under(blocks) - bottoms.under(blocks)) * cache.block_size / tokens
        # Whole leaves go at once, so a smaller tree is not the top of a larger one.
        return replays.on(sizes.at(blocks)).hit_rate

    while rate_at(most) < ceiling:
        most += most // 8 + 1
    enough = least + bisect_left(range(least, most), ENOUGH * ceiling, key=rate_at)
    points = {round(least * (most / least) ** (step / (_POINTS - 1))) for step in range(_POINTS)}
    points |= {enough, sizes.now or most}
    return Capacity(sizes, [(blocks, rate_at(blocks)) for blocks in sorted(points)], ceiling, enough, most)


def _replayed(replays: Replays, sizes: Blocks, guess: int) -> Capacity:
    """`guess` is about the size that keeps every hit."""
    ceiling = replays.on(sizes.at(None)).hit_rate
    rates: dict[int, float] = {}

    def reaches(size: int, share: float) -> bool:
        rates[size] = replays.on(sizes.at(size)).hit_rate
        return rates[size] >= share * ceiling

    def first(share: float) -> int:
        return min(size for size, rate in rates.items() if rate >= share * ceiling)

    size, factor = sizes.least, max((guess / sizes.least) ** (1 / _REPLAYED_POINTS), 2)
    while not reaches(size, 1):
        size = round(size * (factor if size < guess else 2))
    if sizes.now:
        reaches(sizes.now, 1)
    for _ in range(_HALVINGS):
        if below := [size for size in rates if size < first(ENOUGH)]:
            reaches(round(sqrt(max(below) * first(ENOUGH))), ENOUGH)
    return Capacity(sizes, sorted(rates.items()), ceiling, first(ENOUGH), first(1))
