"""The hit rate against the cache's size.

For an LRU cache it follows from the depths of the hits. Any other cache, and any busy server, is replayed at several
sizes.
"""

from bisect import bisect_left
from functools import partial
from math import sqrt

from msgspec import Struct

from inspector.analysis.lru_depths import Depths
from inspector.analysis.radix_hits import radix_hits
from inspector.analysis.replayer import Replayer
from inspector.analysis.sizes import Blocks, sizes_of
from inspector.logs.request import overlap
from inspector.predict.blocks.deployment import Deployment

# The size that is advised reaches this share of an unlimited cache's hits.
ENOUGH = 0.95
_POINTS = 10
# For a radix cache, the size that reaches ENOUGH is found to within this share.
_NEAR = 0.01
# Where each point takes a slow replay: about how many lead up to the ceiling, and how many narrow down ENOUGH.
_REPLAYED_POINTS, _HALVINGS = 4, 3


class Capacity(Struct, frozen=True):
    # The unit of its sizes.
    sizes: Blocks
    # Each size, and the rate there. From the smallest cache that takes every request.
    curve: list[tuple[int, float]]
    ceiling: float
    # The smallest sizes that were found to reach ENOUGH of the ceiling, and all of it.
    enough: int
    all: int
    is_estimate: bool = False


def capacity(replayer: Replayer, deployment: Deployment, found: Depths, overlaps: bool | None) -> Capacity:
    """`overlaps` is worked out from the requests, unless the caller knows it already."""
    cache, is_long = deployment.cache, not replayer.history.is_whole
    sizes = sizes_of(deployment, found.longest)
    if cache.slots:
        return _replayed(replayer, sizes, sizes.least)
    least, most = sizes.least, max(sizes.least, found.deepest)
    overlaps = overlap(keyed.prompt.request for keyed in replayer.keyed) if overlaps is None else overlaps
    if cache.is_hybrid or deployment.step_ms or deployment.offload or deployment.pools or overlaps or found.has_options:
        return _replayed(replayer, sizes, most)
    per_block, ceiling = cache.block_size / replayer.history.sums.prompt_tokens, found.hits(most)
    enough = least + bisect_left(range(least, most), ENOUGH * ceiling, key=found.hits)
    points = {round(least * (most / least) ** (step / (_POINTS - 1))) for step in range(_POINTS)} | {sizes.now or most}
    hits = {blocks: found.hits(blocks) for blocks in (*points, enough)}
    if not (cache.kind.block_lru or is_long):
        hits, enough, most = _of_radix(replayer, deployment, points, ceiling, enough, most)
    curve = [(blocks, hits[blocks] * per_block) for blocks in sorted({*points, enough, most})]
    return Capacity(sizes, curve, ceiling * per_block, enough, most, is_long and not cache.kind.block_lru)


def _of_radix(
    replayer: Replayer, deployment: Deployment, points: set[int], ceiling: int, guess: int, most: int
) -> tuple[dict[int, int], int, int]:
    """The blocks that hit at each size that was tried, and the sizes that reach ENOUGH of the ceiling and all of it.

    `guess` and `most` are those of an LRU cache, which are near.
    """
    hits: dict[int, int] = {}

    def try_sizes(*sizes: int) -> None:
        new = sorted({size for size in sizes if size >= min(points)} - hits.keys())
        passes = [partial(radix_hits, deployment=deployment, num_blocks=size) for size in new]
        hits.update(zip(new, replayer.run(passes), strict=True))

    try_sizes(*points, guess, round(guess * (1 + _NEAR)))
    while hits[most] < ceiling:
        try_sizes(most := most + most // 8 + 1)
    while True:
        enough = min(size for size in hits if hits[size] >= ENOUGH * ceiling)
        below = max((size for size in hits if size < enough), default=enough)
        if enough - below <= max(_NEAR * enough, 1):
            return hits, enough, most
        # Most often the guess is right, and one size just below it shows that.
        try_sizes(enough - max(round(_NEAR * enough) - 1, 1) if enough == guess else (below + enough) // 2)


def _replayed(replayer: Replayer, sizes: Blocks, guess: int) -> Capacity:
    """`guess` is about the size that keeps every hit."""
    ceiling = replayer.on(sizes.at(None)).hit_rate
    rates: dict[int, float] = {}

    def reaches(size: int, share: float) -> bool:
        rates[size] = replayer.on(sizes.at(size)).hit_rate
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
