"""The hit rate against the cache's size.

An LRU cache of any size holds the top of one stack of blocks. So one pass that notes how deep each hit lay gives
the rate at every size (Mattson's method).
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, groupby, repeat
from math import isqrt

from msgspec import Struct

from engine.cache.keys import blocks_for, matchable_blocks
from inspector.simulation.jobs import Job
from inspector.simulation.replay import Deployment, hit_rate

ENOUGH = 0.95
_POINTS = 10


class Capacity(Struct, frozen=True):
    # Blocks for each replica, and the rate there. From the smallest pool that takes every request.
    curve: list[tuple[int, float]]
    ceiling: float
    # The smallest pools that reach ENOUGH of the ceiling, and all of it.
    enough_blocks: int
    all_blocks: int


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


def capacity(jobs: Sequence[Job], routes: Sequence[int], deployment: Deployment) -> Capacity:
    size, kind = deployment.cache.block_size, deployment.cache.kind
    stacks = {replica: _Stack(count) for replica, count in Counter(routes).items()}
    # Each run of hits lay below its first depth, and down to its last.
    found: list[tuple[int, int]] = []
    for job, replica in zip(jobs, routes, strict=True):
        stacks[replica].serve(job, size, kind.reuses_empty_first, found)
    tops, bottoms = (_Excess([run[end] for run in found]) for end in (0, 1))
    tokens = sum(job.prompt.num_tokens for job in jobs)
    least = max(blocks_for(job.total_tokens, size) for job in jobs)
    most = max([least, *(bottom for _, bottom in found)])
    ceiling = sum(bottom - top for top, bottom in found) * size / tokens

    rate_at: Callable[[int], float]
    if not kind.block_lru:
        # Whole leaves go at once, so a smaller tree is not the top of a larger one. It has to be replayed.
        rate_at = cache(lambda blocks: hit_rate(jobs, deployment.with_blocks(blocks)))
        while rate_at(most) < ceiling:
            most += most // 8 + 1
    else:

        def rate_at(blocks: int) -> float:
            return (tops.under(blocks) - bottoms.under(blocks)) * size / tokens

    enough = least + bisect_left(range(least, most), ENOUGH * ceiling, key=rate_at)
    sizes = {round(least * (most / least) ** (step / (_POINTS - 1))) for step in range(_POINTS)}
    sizes |= {enough, deployment.cache.num_blocks or most}
    return Capacity([(blocks, rate_at(blocks)) for blocks in sorted(sizes)], ceiling, enough, most)
