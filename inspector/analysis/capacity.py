"""The hit rate against the cache's size.

An LRU cache of any size holds the top of one stack of blocks. So one pass that notes how deep each hit lay gives
the rate at every size (Mattson's method).
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby

from engine.cache.keys import blocks_for, matchable_blocks
from inspector.analysis.replay import CacheOptions, hit_rate
from inspector.analysis.routing import Job

ENOUGH = 0.95
_POINTS = 10


@dataclass(frozen=True, slots=True)
class Capacity:
    # Blocks for each replica, and the rate there. From the smallest pool that takes every request.
    curve: list[tuple[int, float]]
    ceiling: float
    # The smallest pools that reach ENOUGH of the ceiling, and all of it.
    enough_blocks: int
    all_blocks: int


class _Stack:
    """Blocks lie in layers, one for each request that last used them. A Fenwick tree sums the layers' sizes."""

    def __init__(self, layers: int) -> None:
        self._tree = [0] * (layers + 1)
        self._total = 0
        # How many blocks have been taken off the top of each layer. A hit always takes a request's first ones.
        self._taken: list[int] = []
        self._layer_of: dict[bytes, int] = {}
        # The empty block that the last request's partial one left behind.
        self._spare = 0

    def serve(self, job: Job, block_size: int, empty_first: bool, depths: Counter[int]) -> None:
        keys, layer_of = job.chain.keys, self._layer_of
        position, deepest, moves = 0, 0, []
        for layer, run in groupby(map(layer_of.get, keys[: matchable_blocks(job.prompt.num_tokens, block_size)])):
            if layer is None:
                break
            count = sum(1 for _ in run)
            first = max(self._total - self._up_to(layer) + max(position - self._taken[layer], 0) + self._spare, deepest)
            deepest = first + count
            depths.update(range(first + 1, deepest + 1))
            position += count
            moves.append((layer, count, position))
        for layer, count, end in moves:
            self._add(layer, -count)
            self._taken[layer] = end
        partial = int(job.total_tokens % block_size > 0)
        self._spare = partial if empty_first else 0
        # A block that is computed again leaves its old copy where it lay, as the pool does.
        self._add(len(self._taken), len(keys) + (0 if empty_first else partial))
        layer_of.update(dict.fromkeys(keys, len(self._taken)))
        self._taken.append(0)

    def _add(self, layer: int, blocks: int) -> None:
        self._total += blocks
        layer += 1
        while layer < len(self._tree):
            self._tree[layer] += blocks
            layer += layer & -layer

    def _up_to(self, layer: int) -> int:
        blocks, layer = 0, layer + 1
        while layer:
            blocks += self._tree[layer]
            layer &= layer - 1
        return blocks


def capacity(jobs: Sequence[Job], routes: Sequence[int], options: CacheOptions) -> Capacity:
    size = options.block_size
    stacks = {replica: _Stack(count) for replica, count in Counter(routes).items()}
    found: Counter[int] = Counter()
    for job, replica in zip(jobs, routes, strict=True):
        stacks[replica].serve(job, size, options.rules == "vllm", found)
    depths = sorted(found)
    hits = [0, *accumulate(found[depth] for depth in depths)]
    tokens = sum(job.prompt.num_tokens for job in jobs)
    least = max(blocks_for(job.total_tokens, size) for job in jobs)
    most, ceiling = max([least, *depths[-1:]]), hits[-1] * size / tokens

    rate_at: Callable[[int], float]
    if options.rules == "radix":
        # Whole leaves go at once, so a smaller tree is not the top of a larger one. It has to be replayed.
        rate_at = cache(lambda blocks: hit_rate(jobs, replace(options, num_blocks=blocks)))
        while rate_at(most) < ceiling:
            most += most // 8 + 1
    else:

        def rate_at(blocks: int) -> float:
            return hits[bisect_right(depths, blocks)] * size / tokens

    enough = least + bisect_left(range(least, most), ENOUGH * ceiling, key=rate_at)
    sizes = {round(least * (most / least) ** (step / (_POINTS - 1))) for step in range(_POINTS)}
    sizes |= {enough, options.num_blocks or most}
    return Capacity([(blocks, rate_at(blocks)) for blocks in sorted(sizes)], ceiling, enough, most)
