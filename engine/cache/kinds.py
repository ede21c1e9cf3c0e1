"""The table of caches. It imports nothing heavy, as `--help` lists it."""

from typing import NamedTuple


class CacheKind(NamedTuple):
    """One server's rules. Callers read these fields, and never test the name."""

    # What `--cache` takes.
    name: str
    # The class, as `module:name`.
    implementation: str
    # Whether it evicts single blocks in the order they were released. The hit rate at every size then follows from
    # one pass, and a viewer can tell the eviction order from the events.
    block_lru: bool = True
    # Whether a block that is released without a key is reused before any cached block.
    reuses_empty_first: bool = True
    # Blocks of the server's memory that it never gives to a request.
    reserved_blocks: int = 1


VLLM = CacheKind("vllm", "engine.cache.pool:BlockPool")

CACHE_KINDS = {
    kind.name: kind
    for kind in (
        VLLM,
        CacheKind("vllm-0.23", "engine.cache.pool:BlockPool", reuses_empty_first=False),
        CacheKind(
            "radix", "engine.cache.radix:RadixCache", block_lru=False, reuses_empty_first=False, reserved_blocks=0
        ),
    )
}
