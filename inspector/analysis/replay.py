"""Runs prompts through the caches of a fleet, one at a time and without a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine.cache.pool import BlockPool, check_fits
from engine.cache.radix import RadixCache
from inspector.analysis.routing import ROUTERS, Job
from inspector.logs.encoded import Encoded


@dataclass(frozen=True, slots=True)
class CacheOptions:
    rules: str
    block_size: int
    # For each replica. None for an unlimited cache.
    num_blocks: int | None
    replicas: int = 1
    router: str = "round-robin"


@dataclass(frozen=True, slots=True)
class Replay:
    """By job."""

    routes: list[int]
    cached_tokens: list[int]
    # The request that evicted the block where its hit ended, if one did.
    evictors: list[int | None]
    evictions: int


def job_of(prompt: Encoded, options: CacheOptions, conversation: int = 0) -> Job:
    """Raises RequestError for a prompt larger than the pool, which a server would refuse."""
    size, num_blocks = options.block_size, options.num_blocks
    check_fits(prompt.num_tokens, size, num_blocks)
    output = prompt.output_within(size, num_blocks)
    chain = prompt.chain(size)
    chain.extend(output)
    return Job(prompt, chain, prompt.num_tokens + len(output), conversation)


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
        evicted_by[replica].update(dict.fromkeys(evicted, job.prompt.index))
        evicted.clear()
    return Replay(routes, cached_tokens, evictors, sum(cache.evictions for cache in caches.values()))


def hit_rate(jobs: Sequence[Job], options: CacheOptions) -> float:
    return sum(replay(jobs, options).cached_tokens) / sum(job.prompt.num_tokens for job in jobs)


def _cache(options: CacheOptions, on_evict: Callable[[bytes], None]) -> BlockPool | RadixCache:
    if options.rules == "radix":
        return RadixCache(options.block_size, options.num_blocks, on_evict)
    return BlockPool(options.block_size, options.num_blocks, empty_first=options.rules == "vllm", on_evict=on_evict)
