"""Runs prompts through the caches of a fleet, one at a time and without a model."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from engine.cache.keys import KeyChain, matchable_blocks
from engine.cache.pool import BlockPool, check_fits
from engine.cache.radix import RadixCache
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.chains import Chains
from inspector.simulation.routing import ROUTERS, Job


class CacheOptions(Struct, frozen=True):
    rules: str
    block_size: int
    # For each replica. None for an unlimited cache.
    num_blocks: int | None
    replicas: int = 1
    router: str = "round-robin"


class Replay(Struct, frozen=True):
    """By job."""

    routes: list[int]
    cached_tokens: list[int]
    # The request that evicted the block where its hit ended, if one did.
    evictors: list[int | None]
    evictions: int


class Jobs:
    """Makes prompts ready for one kind of cache."""

    def __init__(self, options: CacheOptions) -> None:
        self._options = options
        self._chains = Chains(options.block_size)

    def of(self, prompt: TokenizedRequest, conversation: int = 0) -> Job:
        """Raises RequestError for a prompt larger than the pool, which a server would refuse."""
        size, num_blocks = self._options.block_size, self._options.num_blocks
        check_fits(prompt.num_tokens, size, num_blocks)
        output = prompt.output_within(size, num_blocks)
        chain = self._chains.of(prompt, output, with_tokens=self._options.rules == "radix")
        return Job(prompt, chain, prompt.num_tokens + len(output), conversation)


class Seen:
    def __init__(self) -> None:
        self._keys: set[bytes] = set()

    def add(self, keys: Sequence[bytes]) -> int:
        """Returns how many of a chain's keys were there. With a key, all before it are, so these are its first."""
        before = len(self._keys)
        self._keys.update(keys)
        return len(keys) - (len(self._keys) - before)


class _Unlimited:
    """A cache that never evicts needs no blocks, only its keys."""

    evictions = 0

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._seen = Seen()

    def serve(self, chain: KeyChain, prompt_tokens: int, total_tokens: int) -> int:
        return min(self._seen.add(chain.keys), matchable_blocks(prompt_tokens, self._block_size))


def replay(jobs: Sequence[Job], options: CacheOptions) -> Replay:
    size = options.block_size
    routes = ROUTERS[options.router](jobs, options.replicas) if options.replicas > 1 else [0] * len(jobs)
    evicted: list[bytes] = []
    caches = {replica: _cache(options, evicted.append) for replica in set(routes)}
    evicted_by: dict[int, dict[bytes, int]] = {replica: {} for replica in caches}
    cached_tokens, evictors = [], []
    for job, replica in zip(jobs, routes, strict=True):
        hit = caches[replica].serve(job.chain, job.prompt.num_tokens, job.total_tokens)
        cached_tokens.append(hit * size)
        evictors.append(evicted_by[replica].get(job.chain.keys[hit]) if hit < len(job.chain.keys) else None)
        if evicted:
            evicted_by[replica].update(dict.fromkeys(evicted, job.prompt.index))
            evicted.clear()
    return Replay(routes, cached_tokens, evictors, sum(cache.evictions for cache in caches.values()))


def hit_rate(jobs: Sequence[Job], options: CacheOptions) -> float:
    return sum(replay(jobs, options).cached_tokens) / sum(job.prompt.num_tokens for job in jobs)


def _cache(options: CacheOptions, on_evict: Callable[[bytes], None]) -> BlockPool | RadixCache | _Unlimited:
    if options.num_blocks is None:
        return _Unlimited(options.block_size)
    if options.rules == "radix":
        return RadixCache(options.block_size, options.num_blocks, on_evict)
    return BlockPool(options.block_size, options.num_blocks, empty_first=options.rules == "vllm", on_evict=on_evict)
