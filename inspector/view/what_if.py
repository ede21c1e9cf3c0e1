"""The same traffic, replayed as it is and with some changes to its prompts or its cache."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.groups import FULL
from engine.cache.keys import blocks_for
from engine.cache.kinds import CACHE_KINDS, CacheKind
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.events import SlotRules
from inspector.analysis.replayer import Change, Replayer
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import Totals
from inspector.prompts.prices import Counts
from inspector.runtime.wording import count
from inspector.view.hosted_options import options_of

_MOST_BLOCKS = 1 << 30


class WhatIf(Struct, frozen=True):
    # By request, its share of the totals. `after` lacks those that the cache would refuse.
    before: dict[int, Totals]
    after: dict[int, Totals]
    # What each of those would then compute, and pay.
    refused: dict[int, Totals]
    # The requests, those whose hit changes most first.
    by_change: list[int]
    # How to make the chosen options real.
    advice: str = ""

    def totals(self, requests: Iterable[int]) -> tuple[Totals, Totals]:
        pairs = [(self.before[at], self.after.get(at) or self.refused[at]) for at in requests]
        return Totals.sum(old for old, _ in pairs), Totals.sum(new for _, new in pairs)


def what_if(replayer: Replayer, change: Change, chosen: Iterable[tuple[str, str]] = ()) -> WhatIf | str:
    """Returns both replays, or why there can be none. `chosen` pairs a hosted cache's options with their choices."""
    options = options_of(replayer)
    made = [make() for option, choice in chosen if (make := options.get(option, {}).get(choice))]
    change = replayer.combined([change, *(one for one, _ in made)])
    reports, size = replayer.history.reports, (change.setup or replayer.setup).facts.block_size
    if replayer.setup.facts.unit and any(not report.prompt.ids_in(size) for report in reports):
        return "A hash trace cannot be cut finer than its own blocks, so this cache cannot be tried on it."
    before, after = replayer.shares(Change()), replayer.shares(change)
    if before is None or after is None:
        return "The chat template refuses the fixed prompts."
    refused = {
        report.index: Totals(
            report.prompt_tokens,
            cost=replayer.pricing.cost(report.request, Counts(report.prompt_tokens)) if replayer.pricing else 0,
        )
        for report in reports
        if report.index not in after
    }
    by_change = sorted(before, key=lambda at: -abs(after.get(at, Totals()).cached_tokens - before[at].cached_tokens))
    return WhatIf(before, after, refused, by_change, " ".join(advice for _, advice in made).strip())


class Setting(NamedTuple):
    """One of a server's that can be tried."""

    name: str
    text: Callable[[Deployment], str]
    # Takes the real server, the one on trial, and a direction.
    step: Callable[[Deployment, Deployment, int], Deployment]


def settings_of(setup: CacheSetup) -> list[Setting]:
    """A provider's cache has none."""
    size, kind = Setting("pool size", _size_text, _resized), Setting("cache kind", _kind_text, _next_kind)
    return [size, kind] if isinstance(setup, Deployment) else []


def _size_text(deployment: Deployment) -> str:
    blocks = deployment.cache.num_blocks
    return "unlimited" if blocks is None else count(blocks, deployment.facts.unit or "")


def _kind_text(deployment: Deployment) -> str:
    cache = deployment.cache
    return f"{cache.kind.name} ({count(cache.slots.count, 'slot') if cache.slots else cache.kind.release})"


def _resized(now: Deployment, tried: Deployment, by: int) -> Deployment:
    """Twice as large, or half."""
    blocks = tried.cache.num_blocks
    return tried.with_blocks(blocks and (min(2 * blocks, _MOST_BLOCKS) if by > 0 else max(blocks // 2, 1)))


def _next_kind(now: Deployment, tried: Deployment, by: int) -> Deployment:
    kinds = list(CACHE_KINDS.values())
    kind = kinds[(kinds.index(tried.cache.kind) + by) % len(kinds)]
    # Unless it was resized, start from the real cache, so that cycling through the kinds loses no setting.
    round_trip = _with_kind(_with_kind(now, tried.cache.kind), now.cache.kind)
    is_resized = _with_kind(tried, now.cache.kind).cache.num_blocks != round_trip.cache.num_blocks
    return _with_kind(tried if is_resized else now, kind)


def _with_kind(deployment: Deployment, kind: CacheKind) -> Deployment:
    """With room for as many tokens. llama-server gets its default slots and no RAM cache, as that is sized in bytes."""
    cache = deployment.cache
    if kind == cache.kind:
        return deployment
    size = 1 if kind.has_slots else DEFAULT_BLOCK_SIZE if cache.slots else cache.block_size
    tokens = cache.num_blocks and cache.num_blocks * cache.block_size // len(cache.groups)
    slots = replace(SlotRules(), ram_mib=0) if kind.has_slots else None
    return replace(deployment, cache=CacheSpec(size, tokens and blocks_for(tokens, size), kind, (FULL,), slots=slots))
