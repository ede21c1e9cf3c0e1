"""What a source of events can tell. Panels ask this, and show the rest as unknown or as an estimate."""

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.kinds import CACHE_KINDS, VLLM
from engine.cache.spec import CacheSpec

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
    return replace(source, eviction_order=spec_of(info).kind.block_lru)


def spec_of(info: ev.Ready) -> CacheSpec:
    """A size that is unknown becomes no limit."""
    return CacheSpec(info.block_size, info.num_blocks or None, CACHE_KINDS.get(info.cache, VLLM))
