"""What a source of events can tell. Panels ask this, and show the rest as unknown or as an estimate."""

from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.groups import FULL, parse_groups
from engine.cache.kinds import CACHE_KINDS, VLLM
from engine.cache.spec import CacheSpec
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.protocol import CacheSetup
from inspector.predict.reported import ReportedOnly

Origin = Literal["simulation", "proxy"]
# What a dashboard shows in place of a device.
DEVICES: dict[Origin, str] = {"simulation": "no model", "proxy": "predicted"}


class Source(Struct, frozen=True):
    # Whether it has requests and their hits. If not, a chain of stored blocks stands in for a request.
    requests: bool = True
    # Whether it tells which blocks are held, and which are free.
    refcounts: bool = True
    # Whether blocks are evicted in just the order they were released.
    eviction_order: bool = True
    # What it shows of its cache: the blocks, the slots, or only what each call read and wrote.
    contents: Literal["blocks", "slots", "calls"] = "blocks"
    first_token_times: bool = False
    # Whether its hits are a prediction, beside which a server reports its own; and whether they are only those reports.
    predicts: bool = False
    only_reports: bool = False

    @property
    def blocks(self) -> bool:
        return self.contents == "blocks"

    @property
    def calls(self) -> bool:
        return self.contents == "calls"


ENGINE = Source(first_token_times=True)
SIMULATION = Source()
PROXY = Source(first_token_times=True, predicts=True)
KV_EVENTS = Source(requests=False, refcounts=False, eviction_order=False)


def source_of(info: ev.Ready) -> Source:
    if info.inferred:
        return KV_EVENTS
    source = {"engine": ENGINE, "simulation": SIMULATION, "proxy": PROXY}[info.origin]
    if info.reported_only:
        return replace(source, contents="calls", predicts=False, only_reports=True)
    if info.hosted:
        return replace(source, contents="calls")
    return replace(source, eviction_order=spec_of(info).kind.block_lru, contents="slots" if info.slots else "blocks")


def with_a_size(setup: CacheSetup, num_blocks: int) -> CacheSetup:
    """A dashboard draws each block, so a pool with no limit gets this one."""
    if isinstance(setup, Deployment) and not (setup.cache.num_blocks or setup.cache.slots):
        return setup.with_blocks(num_blocks)
    return setup


def ready_for(setup: CacheSetup, model: str, origin: Origin, tokens_per_id: int) -> ev.Ready:
    """The first event of a predicted cache. `setup_of` is its inverse."""
    facts = setup.facts
    ready = ev.Ready(model, DEVICES[origin], "", facts.block_size, 0, 0, cache=facts.name or "", origin=origin)
    if not isinstance(setup, Deployment):
        hosted = setup.caches if isinstance(setup, HostedSetup) else None
        return replace(ready, hosted=hosted, reported_only=facts.why_unpredicted or None)
    spec = setup.cache
    return replace(
        ready,
        # With slots, the cache's size is llama-server's context.
        **{"context_length" if spec.slots else "num_blocks": spec.num_blocks or 0},
        tokens_per_id=tokens_per_id,
        groups=",".join(map(str, spec.groups)),
        max_num_seqs=spec.max_num_seqs,
        max_num_batched_tokens=spec.max_num_batched_tokens,
        step_ms=setup.step_ms,
        block_bytes=spec.block_bytes,
        slots=spec.slots,
        offload=setup.offload,
    )


def setup_of(info: ev.Ready | None) -> CacheSetup:
    if info is None:
        return Deployment(CacheSpec(1))
    if info.reported_only:
        return ReportedOnly(info.reported_only)
    if info.hosted:
        return HostedSetup(info.hosted)
    # Chains that are inferred from stores are of the full-attention group alone.
    spec = replace(spec_of(info), groups=(FULL,)) if info.inferred else spec_of(info)
    return Deployment(spec, step_ms=info.step_ms, offload=info.offload, has_trace_blocks=info.tokens_per_id > 1)


@lru_cache
def spec_of(info: ev.Ready) -> CacheSpec:
    """A size that is unknown becomes no limit."""
    return CacheSpec(
        info.block_size,
        (info.context_length if info.slots else info.num_blocks) or None,
        CACHE_KINDS.get(info.cache, VLLM),
        parse_groups(info.groups),
        info.max_num_seqs,
        info.max_num_batched_tokens,
        info.block_bytes,
        info.slots,
    )
