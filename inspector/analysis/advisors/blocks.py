"""Findings where the prompts are fine, and the cache's size, router, partitions or block size is at fault."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import compress
from operator import itemgetter

from msgspec.structs import replace

from engine.cache.keys import blocks_for
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.analysis.advisors.base import Advisor
from inspector.analysis.capacity import ENOUGH, Capacity, capacity
from inspector.analysis.finding import Finding, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.remedies import Remedy, best_of, most_on_a_gpu, remedies
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.analysis.result import RouterResult
from inspector.analysis.reuse import GrowingReuse, Reuse, reuse_of
from inspector.analysis.sums import NOTABLE
from inspector.diagnosis.causes import cache as causes
from inspector.logs.request import CacheOptions, Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import ROUTERS, busiest_share
from inspector.predict.replay import totals
from inspector.runtime.wording import count

# A router has to gain this much to be worth a change.
_BETTER_ROUTER = 0.01
# With this many salts, and nearly one for each request, they are probably not tenants.
_MANY_TENANTS = 20
_SALT_BY_TENANT = "Unless each request is another tenant's, derive the salt from the tenant alone. Keep tenants apart."
_WAS_SMALL = "The cache was too small"
_HOLDS_A_STATE = "A block must hold a Mamba state."
_CHECK_ANSWERS = "Check the model's answers after a change."


def _without_option(name: str, requests: list[Request]) -> Iterator[Request]:
    unset = {name: getattr(CacheOptions(), name)}
    return (replace(one, cache_options=replace(one.cache_options, **unset)) for one in requests if one.cache_options)


class BlockAdvisor(Advisor):
    def __init__(self, replayer: Replayer) -> None:
        super().__init__(replayer)
        assert isinstance(replayer.setup, Deployment)
        self.deployment = replayer.setup
        # Whether requests ran at the same time, if that is known without reading them.
        self.overlaps: bool | None = None
        self.growing_reuse: GrowingReuse | None = None

    @cached_property
    def capacity(self) -> Capacity:
        return capacity(self.replayer, self.deployment, self.reuse[0], self.overlaps)

    @cached_property
    def remedies(self) -> list[Remedy]:
        return remedies(self.replayer, self.capacity)

    @cached_property
    def reuse(self) -> Reuse:
        return self.growing_reuse.result() if self.growing_reuse else reuse_of(self.replayer.keyed, self.deployment)

    @cached_property
    def routers(self) -> list[RouterResult]:
        now, replayer = self.deployment, self.replayer
        names = (name for name in ROUTERS if now.replicas > 1 and (name != "logged" or now.replica_names))
        replayer.prepare(others := [replace(now, router=name) for name in names])
        loads = replayer.run([partial(busiest_share, deployment=other) for other in others])
        return [
            RouterResult(other.router, replayer.on(other).hit_rate, load, other == now)
            for other, load in zip(others, loads, strict=True)
        ]

    def size_findings(self) -> Iterator[Finding]:
        if lost := self.losses(causes.EVICTION):
            yield self._eviction(lost)
        # A preempted request may get all its blocks back, but it has still waited. So their number counts too.
        lost, tokens = self.history.recomputed, self.history.sums.prompt_tokens
        if len(lost) >= max(2, NOTABLE * len(self.history)) or (lost and worth_telling(lost, tokens, self.history)):
            yield self._preemption(lost)

    def other_findings(self) -> Iterator[Finding]:
        if lost := self.losses(causes.ROUTING):
            yield from self._routing(lost)
        for cause in (causes.CLEARED, causes.ABSENT):
            if lost := self.losses(cause):
                yield Finding(cause, lost, None)
        if lost := self.losses(causes.NOT_CACHED_YET):
            in_turn = self.deployment.with_cache(kind=self.deployment.cache.kind._replace(stores_after_pass=False))
            yield Finding(causes.NOT_CACHED_YET, lost, None).with_fix(Change(setup=in_turn))
        for cause in causes.PROMPT_LOGPROBS.values():
            if lost := self.losses(cause):
                edit = Edit(partial(_without_option, cause.where), (tuple(self.history),))
                yield Finding(cause, lost, None).with_fix(Change(edits=(edit,)))
        if isolated := dict(self.losses_by_application(causes.ISOLATION)):
            yield from self._isolation(isolated)
        for application, lost in self.losses_by_application(causes.SHORT_PREFIX):
            shared = f"They share about {sum(lost.values()) // len(lost):,} tokens"
            yield self._with_small_blocks(Finding(causes.SHORT_PREFIX, lost, application), shared)
        if lost := self.losses(causes.LARGE_BLOCK):
            matched = f"About {sum(lost.values()) // len(lost):,} more tokens of each match"
            yield self._with_small_blocks(Finding(causes.LARGE_BLOCK, lost, None), matched)

    def _resized(self, finding: Finding, size: int, gain: str, verb: str = "Give") -> Finding:
        sizes = self.capacity.sizes
        each = " for each replica" if self.deployment.replicas > 1 else ""
        each += " that has fewer" if each and self.deployment.pools else ""
        advice = f"{verb} the cache {sizes.text(size)}{each}, {gain}. On the server, that is {sizes.flag(size)}."
        return finding.with_fix(Change(setup=sizes.at(size)), advice)

    def _eviction(self, lost: Losses) -> Finding:
        curve, sizes = self.capacity, self.capacity.sizes
        where = "--cache-ram" if self.deployment.cache.slots else causes.EVICTION.where
        finding = Finding(replace(causes.EVICTION, where=where, title="The cache is too small"), lost, None)
        victim, tokens = max(lost.items(), key=itemgetter(1))
        if (evictor := self.history[victim].evicted_by) is not None:
            finding = finding.with_note(
                f"At worst, #{evictor} evicted the start of {tokens:,} tokens that #{victim} needed."
            )
        if sizes.now and any(pool.scale < 1 for pool in self.deployment.pools):
            grown = f"It has since been given {sizes.text(sizes.now)}"
            if curve.enough <= sizes.now:
                return replace(finding, cause=replace(finding.cause, title=_WAS_SMALL, advice=f"{grown}. Keep that."))
            finding = finding.with_note(
                f"{grown}, which alone hits {self.replayer.on(sizes.at(sizes.now)).hit_rate:.1%}."
            )
        if sizes.now is None or curve.all <= sizes.now:
            # The curve does not explain what this cache did, as happens with a live one.
            return finding.with_note(
                f"In a replay, these requests need {sizes.text(curve.all)}. Those that run at once, and "
                "traffic that we did not see, need more."
            )
        finding, verb = finding.with_note(f"{curve.all:,} {sizes.unit} are enough for every hit."), "Give"
        if elsewhere := self._send_elsewhere(lost):
            title, verb = "Another application's requests push these prompts out of the cache", f"{elsewhere} Or give"
            finding = replace(finding, cause=replace(finding.cause, title=title))
        size, share = (curve.enough, f"{ENOUGH:.0%} of ") if curve.enough > sizes.now else (curve.all, "")
        if not self.deployment.cache.slots and (self.deployment.offload or size > most_on_a_gpu(self.deployment)):
            if not (way := best_of(self.remedies, self.replayer.now.hit_rate)):
                return finding.with_advice("None is advised: no size that a server can have gained in a replay.")
            flag = f" On the server, that is {way.flag}." if way.flag else ""
            finding = finding.with_note("The rate with this tier is an estimate.") if way.is_estimate else finding
            return finding.with_fix(Change(setup=way.deployment), f"{verb} the server {way.name}.{flag}")
        return self._resized(finding, size, f"which reaches {share}an unlimited cache's rate", verb)

    def _preemption(self, lost: Losses) -> Finding:
        detail = (
            f"{count(self.history.preemptions, 'preemption')} made them wait, and compute these tokens a second time. "
            "No hit rate shows that. A lower --max-num-seqs also avoids it, by making new requests wait instead."
        )
        finding, sizes = Finding(causes.PREEMPTION, lost, None, detail=detail), self.capacity.sizes
        # A live engine may preempt where a replay of its requests does not.
        if (size := sizes.now) is None or self.deployment.cache.slots or not self.replayer.now.preemptions:
            return finding
        while self.replayer.on(sizes.at(size)).preemptions:
            size = min([2 * size, *(point for point, _ in self.capacity.curve if point > size)])
        return self._resized(finding, size, "with which none is preempted")

    def _send_elsewhere(self, lost: Losses) -> str | None:
        """Advice for when one application does most of the evicting, and the others fit without it."""
        history, evictors, hits = self.history, Counter[int](), Counter[int]()
        for report in history.reports if len(history.application_tokens) > 1 else ():
            hits[victim := report.diagnosis.application] += report.cached_tokens
            for eviction, tokens in report.evictions:
                if (application := history.application_of(eviction.by)) is not None and application != victim:
                    evictors[application] += tokens
        culprit, tokens = max(evictors.items(), key=itemgetter(1), default=(0, 0))
        if 2 * tokens <= sum(lost.values()):
            return None
        total, cached = history.sums.prompt_tokens - history.application_tokens[culprit], hits.total() - hits[culprit]
        others = compress(self.replayer.metered, map(culprit.__ne__, history.applications))
        rate = totals(others, self.deployment).hit_rate
        if 2 * (rate * total - cached) <= sum(lost.values()):
            return None
        example, gain = history.indexes[history.applications.index(culprit)], f"{rate:.1%}, not {cached / total:.1%}"
        return f"Send the requests like #{example} to another server: the rest then hit {gain}."

    def _routing(self, lost: Losses) -> Iterator[Finding]:
        """Each replica has to compute a common prefix once. That is a finding only if another router does better."""
        best = max((router for router in self.routers if router.name != "logged"), key=lambda router: router.hit_rate)
        if best.hit_rate - self.replayer.now.hit_rate >= _BETTER_ROUTER:
            how = "each conversation to one replica" if best.name == "sticky" else "each prompt to where its prefix is"
            change = Change(setup=replace(self.deployment, router=best.name))
            yield Finding(causes.ROUTING, lost, None).with_fix(change, f"Use a {best.name} router: send {how}.")

    def _isolation(self, losses: dict[int, Losses]) -> Iterator[Finding]:
        salts = {application: Counter[str | None]() for application in losses}
        for report in self.history.reports:
            if report.diagnosis.application in salts:
                salts[report.diagnosis.application][report.prompt.request.salt] += 1
        for application, lost in losses.items():
            tenants, requests = len(salts[application]), salts[application].total()
            cause, detail = causes.ISOLATION, f"{count(tenants, 'tenant')} send it, each to its own partition."
            if tenants >= max(_MANY_TENANTS, 0.9 * requests):
                cause = replace(cause, title="The salt changes with each request", advice=_SALT_BY_TENANT)
                detail = f"{count(requests, 'request')} have {tenants:,} salts."
            yield Finding(cause, lost, application, detail=detail)

    def _with_small_blocks(self, finding: Finding, what_is_lost: str) -> Finding:
        """They are replayed in the same memory. A hash trace cannot be cut finer than its own blocks."""
        cache, size, advice = self.deployment.cache, DEFAULT_BLOCK_SIZE, finding.cause.advice
        if smallest := self.deployment.smallest_block:
            size = smallest.size if smallest.changes else cache.block_size
            advice = f"{_HOLDS_A_STATE} On the server, {' and '.join(smallest.changes)}. {_CHECK_ANSWERS}"
        elif cache.has_states:
            size = cache.block_size // 2
            advice = (
                f"{_HOLDS_A_STATE} If the model's has 32 bits, --mamba-ssm-cache-dtype float16 about halves it; pass "
                f"your --model to know. {_CHECK_ANSWERS}"
            )
        step = max(keyed.prompt.tokens_per_id for keyed in self.replayer.keyed)
        size = blocks_for(size, step) * step
        finding = finding.with_note(f"{what_is_lost}, and a block has {cache.block_size:,}.")
        blocks = cache.num_blocks and blocks_for(cache.num_blocks * cache.block_size, size)
        if smallest and cache.num_blocks and cache.block_bytes:
            blocks = max(cache.num_blocks * cache.block_bytes * smallest.size // (smallest.bytes * size), 1)
        smaller = Change(setup=self.deployment.with_cache(block_size=size, num_blocks=blocks))
        if size < cache.block_size and self.replayer.totals(smaller):
            return finding.with_note(f"The rate after the fix is for blocks of {size:,}.").with_fix(smaller, advice)
        if cache.has_states:
            advice = "No setting gives this model smaller blocks. Text that is shared pays only up to a block's edge."
        return finding.with_advice(advice)
