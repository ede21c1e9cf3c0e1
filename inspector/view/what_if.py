"""The same traffic, replayed as it is and with some changes to its prompts or its cache."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from engine.cache.groups import FULL
from engine.cache.keys import blocks_for
from engine.cache.kinds import CacheKind
from engine.cache.spec import CacheSpec
from engine.events import SlotRules
from inspector.analysis.finding import Finding
from inspector.analysis.fixes import FixEvaluator
from inspector.diagnosis.miss_report import MissReport
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Admitted, Finished, Totals, replay
from inspector.predict.keys import KeyedRequest
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Counts, Pricing

_DEFAULT_BLOCK = 16


class Side(Struct, frozen=True):
    # By request. One that the cache would refuse is left out, and counts in the totals as computed.
    counts: dict[int, Counts]
    # Every request's part of the totals.
    shares: dict[int, Totals]

    def totals(self, requests: Iterable[int]) -> Totals:
        own = [self.shares[request] for request in requests]
        return Totals(*map(sum, zip(*map(astuple, own), strict=True))) if own else Totals(0, 0)


class WhatIf(Struct, frozen=True):
    before: Side
    after: Side


def with_kind(deployment: Deployment, kind: CacheKind) -> Deployment:
    """The deployment with another kind of cache, which has room for as many tokens.

    llama-server gets its default slots and no RAM cache, as that is sized in bytes.
    """
    cache = deployment.cache
    if kind == cache.kind:
        return deployment
    size = 1 if kind.has_slots else _DEFAULT_BLOCK if cache.slots else cache.block_size
    tokens = cache.num_blocks and cache.num_blocks * cache.block_size // len(cache.groups)
    slots = replace(SlotRules(), ram_mib=0) if kind.has_slots else None
    spec = CacheSpec(size, tokens and blocks_for(tokens, size), kind, (FULL,), slots=slots)
    return replace(deployment, cache=spec)


def what_if(
    reports: Sequence[MissReport],
    encoder: Encoder,
    now: Deployment,
    other: Deployment,
    findings: Iterable[Finding],
    pricing: Pricing,
) -> WhatIf | str:
    """Returns both replays, or why there can be none. The fixes of `findings` are applied. Safe on a thread."""
    if any(not report.prompt.ids_in(other.cache.block_size) for report in reports):
        return "A hash trace cannot be cut finer than its own blocks, so this cache cannot be tried on it."
    fixes = tuple(fix for finding in findings for fix in finding.fixes)
    before = FixEvaluator(reports, encoder, now.with_blocks(None)).keyed_requests
    after = FixEvaluator(reports, encoder, other.with_blocks(None)).fixed_requests(fixes)
    if after is None:
        return "The chat template refuses the fixed prompts."
    return WhatIf(_side(before, now, pricing), _side(after, other, pricing))


def _side(keyed_requests: Sequence[KeyedRequest], deployment: Deployment, pricing: Pricing) -> Side:
    fitting, counts, again = deployment.cache.fitting, dict[int, Counts](), dict[int, int]()
    taken = (
        replace(j, total_tokens=fitting(j.total_tokens))
        for j in keyed_requests
        if fitting(j.prompt.num_tokens) == j.prompt.num_tokens
    )
    for outcome in replay(taken, deployment, explained=False):
        if isinstance(outcome, Admitted):
            counts[outcome.keyed.prompt.index] = Counts(outcome.keyed.prompt.num_tokens, outcome.cached_tokens)
        elif isinstance(outcome, Finished):
            again[outcome.keyed.prompt.index] = outcome.recomputed_tokens
    shares = {}
    for prompt in (keyed.prompt for keyed in keyed_requests):
        own = counts.get(prompt.index, Counts(prompt.num_tokens))
        cost = pricing.cost(prompt.request, own)
        shares[prompt.index] = Totals(own.prompt, own.read, again.get(prompt.index, 0), cost=cost)
    return Side(counts, shares)
