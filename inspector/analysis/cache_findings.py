"""Findings where the prompts are fine, and the cache's size, router, partitions or block size is at fault."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from engine.cache.keys import blocks_for
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.analysis.capacity import ENOUGH, Capacity
from inspector.analysis.prompt_findings import application_sizes, worth_telling
from inspector.analysis.result import Finding, Outcome, RouterResult
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.diagnoser import LEAST_REPEATED
from inspector.simulation.replay import CacheOptions, Jobs, hit_rate
from inspector.simulation.routing import Job
from inspector.wording import count

# A router has to gain this much to be worth a change.
_BETTER_ROUTER = 0.01
_MANY_TENANTS = 20

ISOLATION = Cause(
    "isolation",
    "cache_salt",
    "Each tenant computes the same prefix",
    "This is the price of isolation. Keep the salts unless everything these tenants send is public: in a shared "
    "cache, first-token time tells one tenant what another sent.",
)
SHORT_PREFIX = Cause(
    "short_prefix",
    "--block-size",
    "The shared prefix is shorter than one block",
    "Use a smaller block size if the model allows it, or lengthen the shared prefix past one block.",
)


def short_prefix_tokens(outcome: Outcome, block_size: int) -> int:
    """A shared prefix that is worth having, and fills no block."""
    shared = outcome.ledger.block_rounding
    return shared if LEAST_REPEATED <= shared == outcome.diagnosis.shared_tokens < block_size else 0


def cache_findings(
    outcomes: Sequence[Outcome],
    jobs: Sequence[Job],
    options: CacheOptions,
    capacity: Capacity,
    routers: Sequence[RouterResult],
) -> Iterator[Finding]:
    sizes = application_sizes(outcomes)

    def losses(lost: Callable[[Outcome], int], among: Sequence[Outcome]) -> dict[int, int]:
        found = {outcome.index: tokens for outcome in among if (tokens := lost(outcome))}
        return found if found and worth_telling(found, sum(o.prompt_tokens for o in among), sizes.total()) else {}

    if lost := losses(lambda o: o.ledger.evicted, outcomes):
        yield _eviction(lost, outcomes, jobs, options, capacity)
    if lost := losses(lambda o: o.ledger.other_replica, outcomes):
        yield from _routing(lost, options, routers)
    by_application: dict[int, list[Outcome]] = {}
    for outcome in outcomes:
        by_application.setdefault(outcome.diagnosis.application, []).append(outcome)
    small_blocks = None
    for application, members in by_application.items():
        if lost := losses(lambda o: o.ledger.isolated, members):
            yield _isolation(lost, application, members)
        if lost := losses(lambda o: short_prefix_tokens(o, options.block_size), members):
            small_blocks = small_blocks or _with_small_blocks(jobs, options)
            detail = (
                f"They share about {sum(lost.values()) // len(lost):,} tokens, and a block has {options.block_size:,}. "
                f"The rate after the fix is for blocks of {small_blocks[0]:,}."
            )
            yield Finding(SHORT_PREFIX, lost, application, detail=detail, hit_rate_after_fix=small_blocks[1])


def _eviction(
    lost: dict[int, int], outcomes: Sequence[Outcome], jobs: Sequence[Job], options: CacheOptions, capacity: Capacity
) -> Finding:
    evictors: Counter[tuple[int, int]] = Counter(
        {(o.evicted_by, o.index): lost[o.index] for o in outcomes if o.index in lost and o.evicted_by is not None}
    )
    detail = f"{capacity.all_blocks:,} blocks would keep every hit."
    for (evictor, victim), tokens in evictors.most_common(1):
        detail = f"At worst, #{evictor} evicted the start of {tokens:,} tokens that #{victim} needed. {detail}"
    enough = capacity.enough_blocks > (options.num_blocks or 0)
    blocks = capacity.enough_blocks if enough else capacity.all_blocks
    share = f"{ENOUGH:.0%} of " if enough else ""
    each = " for each replica" if options.replicas > 1 else ""
    advice = f"Give the cache {blocks:,} blocks{each}, which reaches {share}an unlimited cache's rate."
    cause = Cause("eviction", "--num-blocks", "The cache is too small", advice)
    return Finding(
        cause, lost, None, detail=detail, hit_rate_after_fix=hit_rate(jobs, replace(options, num_blocks=blocks))
    )


def _routing(lost: dict[int, int], options: CacheOptions, routers: Sequence[RouterResult]) -> Iterator[Finding]:
    """Each replica has to compute a common prefix once. That is a finding only if another router does better."""
    current = next(router for router in routers if router.name == options.router)
    best = max(routers, key=lambda router: router.hit_rate)
    if best.hit_rate - current.hit_rate >= _BETTER_ROUTER:
        how = "each conversation to one replica" if best.name == "sticky" else "each prompt to where its prefix is"
        cause = Cause(
            "routing", "--router", "The prefix was on another replica", f"Use a {best.name} router: send {how}."
        )
        yield Finding(cause, lost, None, hit_rate_after_fix=best.hit_rate)


def _isolation(lost: dict[int, int], application: int, members: Sequence[Outcome]) -> Finding:
    tenants = len({outcome.prompt.request.salt for outcome in members})
    if tenants >= max(_MANY_TENANTS, 0.9 * len(members)):
        advice = "Unless each request is another tenant's, derive the salt from the tenant alone. Keep tenants apart."
        cause = replace(ISOLATION, title="The salt changes with each request", advice=advice)
        return Finding(cause, lost, application, detail=f"{count(len(members), 'request')} have {tenants:,} salts.")
    return Finding(
        ISOLATION, lost, application, detail=f"{count(tenants, 'tenant')} send it, each to its own partition."
    )


def _with_small_blocks(jobs: Sequence[Job], options: CacheOptions) -> tuple[int, float]:
    """Their size, and the rate in the same memory. A hash trace cannot be cut finer than its own blocks."""
    step = max(job.prompt.tokens_per_id for job in jobs)
    size = blocks_for(DEFAULT_BLOCK_SIZE, step) * step
    blocks = options.num_blocks and blocks_for(options.num_blocks * options.block_size, size)
    smaller = replace(options, block_size=size, num_blocks=blocks)
    maker = Jobs(smaller)
    return size, hit_rate([maker.of(job.prompt, job.conversation) for job in jobs], smaller)
