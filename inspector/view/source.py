"""What a source of events can tell. Panels ask this, and show the rest as unknown or as an estimate."""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.groups import FULL, parse_groups
from engine.cache.kinds import CACHE_KINDS, VLLM
from engine.cache.spec import CacheSpec
from inspector.predict.blocks.deployment import Deployment

# What `Ready.device` holds where no model runs. They are part of the recording format.
SIMULATED_DEVICE = "no model"
PROXY_DEVICE = "predicted"


class Source(Struct, frozen=True):
    # Whether it has requests and their hits. If not, a chain of stored blocks stands in for a request.
    requests: bool = True
    # Whether it tells which blocks are held, and which are free.
    refcounts: bool = True
    # Whether blocks are evicted in just the order they were released.
    eviction_order: bool = True
    # Whether its cache is made of blocks. If not, it has slots.
    blocks: bool = True
    first_token_times: bool = False
    # Whether its hits are a prediction, beside which a server reports its own.
    predicts: bool = False


ENGINE = Source(first_token_times=True)
SIMULATION = Source()
PROXY = Source(first_token_times=True, predicts=True)
KV_EVENTS = Source(requests=False, refcounts=False, eviction_order=False)


def source_of(info: ev.Ready) -> Source:
    if info.inferred:
        return KV_EVENTS
    source = {SIMULATED_DEVICE: SIMULATION, PROXY_DEVICE: PROXY}.get(info.device, ENGINE)
    return replace(source, eviction_order=spec_of(info).kind.block_lru, blocks=info.slots is None)


def ready_for(deployment: Deployment, model: str, device: str, tokens_per_id: int) -> ev.Ready:
    """The first event of a simulated server. `deployment_of` is its inverse."""
    spec = deployment.cache
    return ev.Ready(
        model,
        device,
        "",
        spec.block_size,
        0 if spec.slots else spec.num_blocks or 0,
        spec.num_blocks or 0 if spec.slots else 0,
        tokens_per_id,
        cache=spec.kind.name,
        groups=",".join(map(str, spec.groups)),
        max_num_seqs=spec.max_num_seqs,
        max_num_batched_tokens=spec.max_num_batched_tokens,
        step_ms=deployment.step_ms,
        block_bytes=spec.block_bytes,
        slots=spec.slots,
    )


def deployment_of(info: ev.Ready) -> Deployment:
    """Chains that are inferred from stores are of the full-attention group alone."""
    spec = spec_of(info)
    return Deployment(replace(spec, groups=(FULL,)) if info.inferred else spec, step_ms=info.step_ms)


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
