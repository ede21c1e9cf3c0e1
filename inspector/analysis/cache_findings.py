"""Findings where the prompts are fine, and the cache's size, router, partitions or block size is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.keys import blocks_for
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.analysis.capacity import ENOUGH, Capacity
from inspector.analysis.finding import NOTABLE, Finding, worth_telling
from inspector.analysis.hybrid_findings import not_kept_findings
from inspector.analysis.losses import Losses
from inspector.analysis.replays import Replays
from inspector.analysis.slot_findings import slot_findings
from inspector.diagnosis.causes import cache as causes
from inspector.predict.blocks.replay import totals
from inspector.runtime.wording import count

# A router has to gain this much to be worth a change.
_BETTER_ROUTER = 0.01
# With this many salts, and nearly one for each request, they are probably not tenants.
_MANY_TENANTS = 20
_CHECK_ANSWERS = "Check the model's answers after a change."


class RouterResult(Struct, frozen=True):
    name: str
    hit_rate: float
    # The share of all requests that its busiest replica gets.
    busiest: float


def cache_findings(replays: Replays, capacity: Capacity, routers: Sequence[RouterResult] = ()) -> Iterator[Finding]:
    if lost := replays.losses(causes.EVICTION):
        yield _eviction(lost, replays, capacity)
    yield from _preemption(replays, capacity)
    yield from not_kept_findings(replays)
    yield from slot_findings(replays, capacity)
    if lost := replays.losses(causes.ROUTING):
        yield from _routing(lost, replays, routers)
    for cause in (causes.CLEARED, causes.ABSENT):
        if lost := replays.losses(cause):
            yield Finding(cause, lost, None)
    if isolated := dict(replays.losses_by_application(causes.ISOLATION)):
        yield from _isolation(isolated, replays)
    for application, lost in replays.losses_by_application(causes.SHORT_PREFIX):
        shared = f"They share about {sum(lost.values()) // len(lost):,} tokens"
        yield _with_small_blocks(Finding(causes.SHORT_PREFIX, lost, application, detail=shared), replays)
    if lost := replays.losses(causes.LARGE_BLOCK):
        matched = f"About {sum(lost.values()) // len(lost):,} more tokens of each match"
        yield _with_small_blocks(Finding(causes.LARGE_BLOCK, lost, None, detail=matched), replays)


def _size_advice(capacity: Capacity, size: int, gain: str) -> str:
    sizes = capacity.sizes
    each = " for each replica" if sizes.deployment.replicas > 1 else ""
    flag = f" On the server, that is {flag}." if (flag := sizes.flag(size)) else ""
    return f"Give the cache {sizes.text(size)}{each}, {gain}.{flag}"


def _eviction(lost: Losses, replays: Replays, capacity: Capacity) -> Finding:
    sizes = capacity.sizes
    where = "--cache-ram" if replays.deployment.cache.slots else causes.EVICTION.where
    cause = replace(causes.EVICTION, where=where, title="The cache is too small")
    victim, tokens = max(lost.items(), key=itemgetter(1))
    evictor = replays.reports[replays.tally.arrival_of(victim) or 0].evicted_by
    worst = f"At worst, #{evictor} evicted the start of {tokens:,} tokens that #{victim} needed. " * (
        evictor is not None
    )
    if sizes.now is None or capacity.all <= sizes.now:
        # The curve does not explain what this cache did, as happens with a live one.
        detail = (
            f"{worst}In a replay, these requests need {sizes.text(capacity.all)}. Those that run at once, and "
            "traffic that we did not see, need more."
        )
        return Finding(cause, lost, None, detail=detail)
    enough = capacity.enough > sizes.now
    size, share = (capacity.enough, f"{ENOUGH:.0%} of ") if enough else (capacity.all, "")
    advice = _size_advice(capacity, size, f"which reaches {share}an unlimited cache's rate")
    if elsewhere := _send_elsewhere(lost, replays):
        cause = replace(cause, title="Another application's requests push these prompts out of the cache")
        advice = f"{elsewhere} Or g{advice[1:]}"
    finding = Finding(cause, lost, None, detail=f"{worst}{capacity.all:,} {sizes.unit} are enough for every hit.")
    return replays.with_fix(finding, advice, replays.on(sizes.at(size)))


def _preemption(replays: Replays, capacity: Capacity) -> Iterator[Finding]:
    """A preempted request may get all its blocks back, but it has still waited. So their number counts too."""
    now, sizes = replays.now, capacity.sizes
    lost = replays.tally.recomputed
    is_frequent = len(lost) >= max(2, NOTABLE * len(replays.reports))
    if not (is_frequent or (lost and worth_telling(lost, now.prompt_tokens, now.prompt_tokens))):
        return
    detail = (
        f"{count(now.preemptions, 'preemption')} made them wait, and compute these tokens a second time. No hit rate "
        "shows that. A lower --max-num-seqs also avoids it, by making new requests wait instead."
    )
    finding, size = Finding(causes.PREEMPTION, lost, None, detail=detail), sizes.now
    # A live engine may preempt where a replay of its requests does not.
    if size is None or replays.deployment.cache.slots or not replays.on(replays.deployment).preemptions:
        yield finding
        return
    while replays.on(sizes.at(size)).preemptions:
        size = min([2 * size, *(point for point, _ in capacity.curve if point > size)])
    yield replays.with_fix(
        finding, _size_advice(capacity, size, "with which none is preempted"), replays.on(sizes.at(size))
    )


def _send_elsewhere(lost: Losses, replays: Replays) -> str | None:
    """Advice for when one application does most of the evicting, and the others fit without it."""
    tally, evictors, hits = replays.tally, Counter[int](), Counter[int]()
    for report in replays.reports if len(tally.application_tokens) > 1 else ():
        hits[own := report.diagnosis.application] += report.cached_tokens
        for eviction, tokens in report.evictions:
            if (application := tally.application_of(eviction.by)) is not None and application != own:
                evictors[application] += tokens
    culprit, tokens = max(evictors.items(), key=itemgetter(1), default=(0, 0))
    if 2 * tokens <= sum(lost.values()):
        return None
    total, cached = replays.now.prompt_tokens - tally.application_tokens[culprit], hits.total() - hits[culprit]
    others = compress(replays.metered(replays.keyed_requests), map(culprit.__ne__, tally.applications))
    rate = totals(others, replays.deployment).hit_rate
    if 2 * (rate * total - cached) <= sum(lost.values()):
        return None
    example = tally.indexes[tally.applications.index(culprit)]
    return (
        f"Send the requests like #{example} to another server: the rest then hit {rate:.1%}, not {cached / total:.1%}."
    )


def _routing(lost: Losses, replays: Replays, routers: Sequence[RouterResult]) -> Iterator[Finding]:
    """Each replica has to compute a common prefix once. That is a finding only if another router does better."""
    current = next(router for router in routers if router.name == replays.deployment.router)
    best = max(routers, key=lambda router: router.hit_rate)
    if best.hit_rate - current.hit_rate >= _BETTER_ROUTER:
        how = "each conversation to one replica" if best.name == "sticky" else "each prompt to where its prefix is"
        after = replays.on(replace(replays.deployment, router=best.name))
        yield replays.with_fix(Finding(causes.ROUTING, lost, None), f"Use a {best.name} router: send {how}.", after)


def _isolation(losses: dict[int, Losses], replays: Replays) -> Iterator[Finding]:
    salts = {application: Counter[str | None]() for application in losses}
    for report in replays.reports:
        if report.diagnosis.application in salts:
            salts[report.diagnosis.application][report.prompt.request.salt] += 1
    for application, lost in losses.items():
        tenants, requests = len(salts[application]), salts[application].total()
        if tenants >= max(_MANY_TENANTS, 0.9 * requests):
            advice = (
                "Unless each request is another tenant's, derive the salt from the tenant alone. Keep tenants apart."
            )
            cause = replace(causes.ISOLATION, title="The salt changes with each request", advice=advice)
            yield Finding(cause, lost, application, detail=f"{count(requests, 'request')} have {tenants:,} salts.")
        else:
            detail = f"{count(tenants, 'tenant')} send it, each to its own partition."
            yield Finding(causes.ISOLATION, lost, application, detail=detail)


def _with_small_blocks(finding: Finding, replays: Replays) -> Finding:
    """They are replayed in the same memory. A hash trace cannot be cut finer than its own blocks."""
    deployment, cache = replays.deployment, replays.deployment.cache
    size, advice = DEFAULT_BLOCK_SIZE, finding.cause.advice
    if smallest := deployment.smallest_block:
        size = smallest.size if smallest.changes else cache.block_size
        advice = f"A block must hold a Mamba state. On the server, {' and '.join(smallest.changes)}. {_CHECK_ANSWERS}"
    elif cache.has_states:
        size = cache.block_size // 2
        advice = (
            "A block must hold a Mamba state. If the model's has 32 bits, --mamba-ssm-cache-dtype float16 about halves "
            f"it; pass your --model to know. {_CHECK_ANSWERS}"
        )
    step = replays.tally.most_tokens_per_id
    size = blocks_for(size, step) * step
    detail = f"{finding.detail}, and a block has {cache.block_size:,}."
    blocks = cache.num_blocks and blocks_for(cache.num_blocks * cache.block_size, size)
    if smallest and cache.num_blocks and cache.block_bytes:
        blocks = max(cache.num_blocks * cache.block_bytes * smallest.size // (smallest.bytes * size), 1)
    after = (
        replays.on_any(deployment.with_cache(block_size=size, num_blocks=blocks)) if size < cache.block_size else None
    )
    if after:
        finding = replace(finding, detail=f"{detail} The rate after the fix is for blocks of {size:,}.")
        return replays.with_fix(finding, advice, after)
    if cache.has_states:
        advice = "No setting gives this model smaller blocks. Text that is shared pays only up to a block's edge."
    return replace(finding.with_advice(advice), detail=detail)
