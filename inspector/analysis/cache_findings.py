"""Findings where the prompts are fine, and the cache's size, router, partitions or block size is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.keys import blocks_for
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.analysis.capacity import ENOUGH, Capacity
from inspector.analysis.finding import Finding, worth_telling
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.cache import ABSENT, CLEARED, EVICTION, ISOLATION, ROUTING, SHORT_PREFIX
from inspector.diagnosis.miss_report import MissReport
from inspector.simulation.jobs import Job, JobMaker
from inspector.simulation.replay import Deployment, hit_rate
from inspector.wording import count

# A router has to gain this much to be worth a change.
_BETTER_ROUTER = 0.01
_MANY_TENANTS = 20


class RouterResult(Struct, frozen=True):
    name: str
    hit_rate: float
    # The share of all requests that its busiest replica gets.
    busiest: float


def cache_findings(
    reports: Sequence[MissReport],
    jobs: Sequence[Job],
    deployment: Deployment,
    capacity: Capacity,
    routers: Sequence[RouterResult] = (),
) -> Iterator[Finding]:
    tokens, cached = sum(r.prompt_tokens for r in reports), sum(r.cached_tokens for r in reports)
    for finding in _findings(reports, jobs, deployment, capacity, routers):
        # These fixes change no prompt, so every token that they add to the hits is saved.
        rate = finding.hit_rate_after_fix
        yield finding if rate is None else replace(finding, saved_tokens=round(rate * tokens) - cached)


def _findings(
    reports: Sequence[MissReport],
    jobs: Sequence[Job],
    deployment: Deployment,
    capacity: Capacity,
    routers: Sequence[RouterResult],
) -> Iterator[Finding]:
    log_tokens = sum(report.prompt.num_tokens for report in reports)

    def losses(cause: Cause, among: Sequence[MissReport]) -> dict[int, int]:
        found = {
            r.index: loss.tokens for r in among if r.cache_losses for loss in r.cache_losses if loss.cause is cause
        }
        return found if found and worth_telling(found, sum(r.prompt_tokens for r in among), log_tokens) else {}

    if lost := losses(EVICTION, reports):
        yield _eviction(lost, reports, jobs, deployment, capacity)
    if lost := losses(ROUTING, reports):
        yield from _routing(lost, deployment, routers)
    yield from (Finding(cause, lost, None) for cause in (CLEARED, ABSENT) if (lost := losses(cause, reports)))
    by_application: dict[int, list[MissReport]] = {}
    for report in reports:
        by_application.setdefault(report.diagnosis.application, []).append(report)
    small_blocks = None
    for application, members in by_application.items():
        if lost := losses(ISOLATION, members):
            yield _isolation(lost, application, members)
        if lost := losses(SHORT_PREFIX, members):
            small_blocks = small_blocks or _with_small_blocks(jobs, deployment)
            detail = (
                f"They share about {sum(lost.values()) // len(lost):,} tokens, and a block has "
                f"{deployment.cache.block_size:,}. The rate after the fix is for blocks of {small_blocks[0]:,}."
            )
            yield Finding(SHORT_PREFIX, lost, application, detail=detail, hit_rate_after_fix=small_blocks[1])


def _eviction(
    lost: dict[int, int], reports: Sequence[MissReport], jobs: Sequence[Job], deployment: Deployment, capacity: Capacity
) -> Finding:
    cause, now = replace(EVICTION, title="The cache is too small"), deployment.cache.num_blocks
    evictors = Counter({(r.evicted_by, r.index): lost[r.index] for r in reports if r.index in lost})
    worst = "".join(
        f"At worst, #{evictor} evicted the start of {tokens:,} tokens that #{victim} needed. "
        for (evictor, victim), tokens in evictors.most_common(1)
        if evictor is not None
    )
    if now is None or capacity.all_blocks <= now:
        # The curve is for these requests one at a time, so it does not explain what this cache did.
        detail = (
            f"{worst}One at a time, these requests need {capacity.all_blocks:,} blocks. Those that run at once, and "
            "traffic that we did not see, need more."
        )
        return Finding(cause, lost, None, detail=detail)
    enough = capacity.enough_blocks > now
    blocks = capacity.enough_blocks if enough else capacity.all_blocks
    share = f"{ENOUGH:.0%} of " if enough else ""
    each = " for each replica" if deployment.replicas > 1 else ""
    advice = f"Give the cache {blocks:,} blocks{each}, which reaches {share}an unlimited cache's rate."
    detail = f"{worst}{capacity.all_blocks:,} blocks would keep every hit."
    rate = hit_rate(jobs, deployment.with_blocks(blocks))
    if elsewhere := _send_elsewhere(lost, reports, jobs, deployment):
        cause = replace(cause, title="Another application's requests push these prompts out of the cache")
        advice = f"{elsewhere} Or g{advice[1:]}"
    return Finding(replace(cause, advice=advice), lost, None, detail=detail, hit_rate_after_fix=rate)


def _send_elsewhere(
    lost: dict[int, int], reports: Sequence[MissReport], jobs: Sequence[Job], deployment: Deployment
) -> str | None:
    """Advice for when one application does most of the evicting, and the others fit without it."""
    application = {report.index: report.diagnosis.application for report in reports}
    evictors = Counter[int]()
    for report in reports:
        for eviction, tokens in report.evictions:
            if eviction.by in application and application[eviction.by] != application[report.index]:
                evictors[application[eviction.by]] += tokens
    culprit, tokens = max(evictors.items(), key=itemgetter(1), default=(0, 0))
    if 2 * tokens <= sum(lost.values()):
        return None
    others = [report for report in reports if application[report.index] != culprit]
    total, cached = sum(r.prompt_tokens for r in others), sum(r.cached_tokens for r in others)
    rate = hit_rate([job for job in jobs if application[job.prompt.index] != culprit], deployment)
    if 2 * (rate * total - cached) <= sum(lost.values()):
        return None
    example = next(index for index, own in application.items() if own == culprit)
    return (
        f"Send the requests like #{example} to another server: the rest then hit {rate:.1%}, not {cached / total:.1%}."
    )


def _routing(lost: dict[int, int], deployment: Deployment, routers: Sequence[RouterResult]) -> Iterator[Finding]:
    """Each replica has to compute a common prefix once. That is a finding only if another router does better."""
    current = next(router for router in routers if router.name == deployment.router)
    best = max(routers, key=lambda router: router.hit_rate)
    if best.hit_rate - current.hit_rate >= _BETTER_ROUTER:
        how = "each conversation to one replica" if best.name == "sticky" else "each prompt to where its prefix is"
        cause = replace(ROUTING, advice=f"Use a {best.name} router: send {how}.")
        yield Finding(cause, lost, None, hit_rate_after_fix=best.hit_rate)


def _isolation(lost: dict[int, int], application: int, members: Sequence[MissReport]) -> Finding:
    tenants = len({report.prompt.request.salt for report in members})
    if tenants >= max(_MANY_TENANTS, 0.9 * len(members)):
        advice = "Unless each request is another tenant's, derive the salt from the tenant alone. Keep tenants apart."
        cause = replace(ISOLATION, title="The salt changes with each request", advice=advice)
        return Finding(cause, lost, application, detail=f"{count(len(members), 'request')} have {tenants:,} salts.")
    return Finding(
        ISOLATION, lost, application, detail=f"{count(tenants, 'tenant')} send it, each to its own partition."
    )


def _with_small_blocks(jobs: Sequence[Job], deployment: Deployment) -> tuple[int, float]:
    """Their size, and the rate in the same memory. A hash trace cannot be cut finer than its own blocks."""
    cache, step = deployment.cache, max(job.prompt.tokens_in(1) for job in jobs)
    size = blocks_for(DEFAULT_BLOCK_SIZE, step) * step
    smaller = CacheSpec(size, cache.num_blocks and blocks_for(cache.num_blocks * cache.block_size, size), cache.kind)
    maker = JobMaker(smaller)
    return size, hit_rate([maker.of(job.prompt, job.conversation) for job in jobs], replace(deployment, cache=smaller))
