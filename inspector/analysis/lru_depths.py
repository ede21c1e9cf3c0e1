"""The hits of an LRU cache at every size, from one pass.

An LRU cache of any size holds the top of one stack of blocks. So it is enough to note how deep each hit lay
(Mattson's method).
"""

from array import array
from bisect import bisect_right
from collections import defaultdict
from functools import partial
from itertools import accumulate
from operator import mul

from engine.cache.keys import matchable_blocks
from engine.cache.runs import KeyRuns
from engine.cache.spec import CacheSpec
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import router
from inspector.predict.keys import KeyedRequest

# Sizes are summed by groups of layers too. Two sums in C are quicker than a walk up a tree, even for millions.
_GROUP = 256
_BITS = 30
_FIELD = (1 << _BITS) - 1


class Depths:
    def __init__(self, edges: dict[int, int], longest: int, has_options: bool = False) -> None:
        """By depth, `edges` has how many runs of hits begin below it, less how many end at it."""
        self._depths = array("q", sorted(edges))
        signs = array("q", map(edges.__getitem__, self._depths))
        self._counts = array("q", accumulate(signs, initial=0))
        self._sums = array("q", accumulate(map(mul, self._depths, signs), initial=0))
        self.deepest = self._depths[-1] if edges else 0
        # The tokens of the longest request.
        self.longest = longest
        # Whether any request has options that change its hit, which only a replay follows.
        self.has_options = has_options

    def hits(self, size: int) -> int:
        """In blocks."""
        at = bisect_right(self._depths, size)
        return self._counts[at] * size - self._sums[at]


class DepthCounter:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._route = deployment, router(deployment)
        self._edges: dict[int, int] = {}
        self._stacks = defaultdict[int, _Stack](partial(_Stack, deployment.cache, self._edges))
        self._longest, self._has_options = 0, False

    def add(self, keyed: KeyedRequest, keys: KeyRuns) -> None:
        """In order of arrival."""
        request = keyed.prompt.request
        if request.after_clear:
            for replica in self._deployment.replicas_called(request.replica):
                self._stacks.pop(replica, None)
        self._stacks[self._route(keyed)].serve(keyed, keys)
        if keyed.total_tokens > self._longest:
            self._longest = keyed.total_tokens
        self._has_options |= request.cache_options is not None

    def result(self) -> Depths:
        return Depths(self._edges, self._longest, self._has_options)


class _Stack:
    """Blocks lie in layers, one for each request that last used them."""

    def __init__(self, cache: CacheSpec, edges: dict[int, int]) -> None:
        self._block_size, self._empty_first, self._edges = cache.block_size, cache.kind.reuses_empty_first, edges
        self._sizes: list[int] = []
        self._group_sizes: list[int] = []
        # How many blocks have been taken off the top of each layer. A hit always takes a request's first ones.
        self._taken = array("q")
        # By branch, from its start on: where a stretch of it ends, the layer that has it, and so on for the next.
        # They are packed into one number, as a long log has a million branches.
        self._layers: dict[int, int] = {}
        # The empty block that the last request's partial one left behind.
        self._spare = 0

    def serve(self, keyed: KeyedRequest, keys: KeyRuns) -> None:
        sizes, groups, taken, edges = self._sizes, self._group_sizes, self._taken, self._edges
        block_size, empty_first = self._block_size, self._empty_first
        most, newest = matchable_blocks(keyed.prompt.num_tokens, block_size), len(sizes)
        position, deepest, moves = 0, 0, []
        for branch, start, end in keys.runs:
            stretches = self._layers.get(branch, 0)
            is_hit, stop = position == start, min(end, most)
            while stretches:
                reach, layer = stretches & _FIELD, stretches >> _BITS & _FIELD
                if is_hit and (count := min(reach, stop) - position) > 0:
                    following = layer // _GROUP + 1
                    above = sum(sizes[layer + 1 : following * _GROUP]) + sum(groups[following:])
                    first = max(above + max(position - taken[layer], 0) + self._spare, deepest)
                    deepest, position = first + count, position + count
                    edges[first] = edges.get(first, 0) + 1
                    edges[deepest] = edges.get(deepest, 0) - 1
                    moves.append((layer, count, position))
                if reach > end:
                    break
                stretches >>= 2 * _BITS
            # A block that is computed again leaves its old copy where it lay, as the pool does.
            self._layers[branch] = (stretches << _BITS | newest) << _BITS | end
        for layer, count, end in moves:
            sizes[layer] -= count
            groups[layer // _GROUP] -= count
            taken[layer] = end
        unfilled = 1 if keyed.total_tokens % block_size else 0
        self._spare = unfilled if empty_first else 0
        if not newest % _GROUP:
            groups.append(0)
        sizes.append(len(keys) + (0 if empty_first else unfilled))
        groups[-1] += sizes[-1]
        taken.append(0)
