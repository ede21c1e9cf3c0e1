"""What an operator can do about a cache that is too small. Each way is replayed."""

import math
from bisect import bisect_left
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import Server
from engine.events import OffloadRules
from inspector.analysis.capacity import ENOUGH, Capacity
from inspector.analysis.replayer import Change, Replayer
from inspector.analysis.sizes import assumed_type, memory_text
from inspector.analysis.sums import NOTABLE
from inspector.predict.blocks.deployment import Deployment
from inspector.runtime.wording import count

_GIB = 2**30
# What an 80 GB card has left beside a small model's weights, and what a host can spare of its memory.
_MOST_ON_A_GPU, _MOST_ON_A_HOST = 64 * _GIB, 512 * _GIB
# Where no model is named, sizes are judged by the KV of an 8B model's token.
_USUAL_TOKEN_BYTES = 128 << 10
# A tier explains the server's counts if it leaves no more than this share of the prediction's error.
_LEFT_BY_A_FIT = 0.25


class Remedy(Struct, frozen=True):
    key: str
    # As in "a CPU tier of 40 GiB".
    name: str
    # The server's flags, and our options that replay it.
    flag: str
    options: tuple[str, ...]
    deployment: Deployment
    hit_rate: float = 0

    @property
    def is_estimate(self) -> bool:
        """Of the tiers, only vLLM's own was checked, and only with full attention."""
        tier = self.deployment.offload
        return tier is not None and (tier.backend != "native" or self.deployment.cache.is_hybrid)


def most_on_a_gpu(deployment: Deployment) -> int:
    """In blocks. A cache that is larger than that already stands on more than we assume."""
    return max(_MOST_ON_A_GPU // _block_bytes(deployment), deployment.cache.num_blocks or 0)


def _block_bytes(deployment: Deployment) -> int:
    return deployment.cache.block_bytes or _USUAL_TOKEN_BYTES * deployment.cache.block_size


def remedies(replayer: Replayer, capacity: Capacity) -> list[Remedy]:
    """The simplest first. A cache with no limit is taken to fill one GPU."""
    deployment = capacity.sizes.at(capacity.sizes.now)
    if is_assumed := deployment.cache.num_blocks is None:
        deployment = deployment.with_blocks(max(most_on_a_gpu(deployment), capacity.sizes.least))
    distinct = round((1 - capacity.ceiling) * replayer.history.sums.prompt_tokens / deployment.cache.block_size)
    ways = list(_ways(deployment, capacity, is_assumed, distinct))
    replayer.prepare(way.deployment for way in ways)
    return [replace(way, hit_rate=replayer.on(way.deployment).hit_rate) for way in ways]


def best_of(ways: list[Remedy], rate_now: float) -> Remedy | None:
    """The first that gains nearly as much as any does."""
    most = max((way.hit_rate - rate_now for way in ways), default=0)
    return next((way for way in ways if way.hit_rate - rate_now >= ENOUGH * most > 0), None)


def _ways(deployment: Deployment, capacity: Capacity, is_assumed: bool, distinct: int) -> Iterator[Remedy]:
    """`distinct` is about how many blocks the log would leave in a cache that never evicts."""
    cache, sizes, blocks = deployment.cache, capacity.sizes, deployment.cache.num_blocks or 0
    is_sglang, wanted = (
        cache.kind.server is Server.SGLANG,
        capacity.enough if capacity.enough > blocks else capacity.all,
    )
    base = ("--num-blocks", str(blocks))
    # A server that has a tier has the cheaper memory set up already.
    tiers = [] if cache.is_hybrid else list(_tiers(deployment, wanted, distinct, base))
    yield from tiers if deployment.offload else ()
    if (size := min(wanted, most_on_a_gpu(deployment))) > blocks or is_assumed:
        name, size = f"{sizes.text(max(size, blocks))} on the GPU", max(size, blocks)
        yield Remedy("gpu_memory", name, sizes.flag(size), ("--num-blocks", str(size)), deployment.with_blocks(size))
    if (times := deployment.kv_bytes) > 1 and not cache.has_states:
        flag, options = f"--kv-cache-dtype {'fp8_e5m2' if is_sglang else 'fp8'}", ("--num-blocks", str(times * blocks))
        name = f"KV in 8 bits, which holds {count(times * blocks, 'block')}"
        yield Remedy("fp8", name, flag, options, deployment.with_cache(num_blocks=times * blocks))
    yield from () if deployment.offload else tiers
    more = replace(deployment, replicas=2 * deployment.replicas, router="prefix")
    routed = (*base, "--replicas", str(more.replicas), "--router", more.router)
    yield Remedy("replicas", f"{more.replicas} replicas behind a prefix router", "", routed, more)


def _tiers(deployment: Deployment, wanted: int, distinct: int, base: tuple[str, ...]) -> Iterator[Remedy]:
    blocks, now = deployment.cache.num_blocks or 0, deployment.offload
    block_bytes = _block_bytes(deployment) * deployment.copies
    rules, assumed = now or plain_tier(deployment, 2 * blocks), assumed_type(deployment)

    def with_tier(key: str, name: str, flag: str, tier: OffloadRules) -> Remedy:
        options = (*base, "--offload-blocks", str(tier.blocks), *(["--offload-disk"] if tier.has_disk else []))
        return Remedy(key, name, flag, options, replace(deployment, offload=tier))

    def text(size: int) -> str:
        tokens = count(size * deployment.cache.block_size, "token")
        return f"{tokens} ({memory_text(size * block_bytes)}{assumed})" if deployment.cache.block_bytes else tokens

    def flag(size: int) -> str:
        gib = f"{math.ceil(100 * size * block_bytes / _GIB) / 100:g}"
        if not deployment.cache.block_bytes:
            gib = "GIB (`analyze --model` tells it)"
        elif assumed and deployment.kv_bytes == 2:
            gib += " (for KV in 16 bits; twice that for float32)"
        return {
            "native": f"--kv-offloading-size {gib}",
            "hicache": f"--enable-hierarchical-cache --hicache-ratio {math.ceil(10 * size / blocks) / 10:g}",
            "lmcache": f"--l1-size-gb {gib} on LMCache's server",
        }[rules.backend]

    # A tier is a second copy of what the GPU has, so it has to hold all that is to hit.
    size = min(max(wanted, 2 * (now.blocks if now else blocks)), _MOST_ON_A_HOST // block_bytes)
    if size > (now.blocks if now else blocks) and not rules.has_disk:
        yield with_tier("cpu_tier", f"a CPU tier of {text(size)}", flag(size), replace(rules, blocks=size))
    if not rules.has_disk:
        disk = {
            "native": 'spec_name TieringOffloadingSpec with a secondary tier of type "fs", in --kv-transfer-config',
            "hicache": "--hicache-storage-backend file",
            "lmcache": "a second tier there",
        }[rules.backend]
        name = f"a disk, which this log fills with about {text(distinct)}, behind a CPU tier of {text(rules.blocks)}"
        yield with_tier("disk_tier", name, f"{flag(rules.blocks)}, and {disk}", replace(rules, has_disk=True))


def plain_tier(deployment: Deployment, blocks: int) -> OffloadRules:
    """The server's own, with its defaults."""
    cache = deployment.cache
    return OffloadRules(blocks, cache.block_size, "hicache" if cache.kind.server is Server.SGLANG else "native")


def fitting_tier(replayer: Replayer, deployment: Deployment, most: int) -> OffloadRules | None:
    """A CPU tier that gives the server's counts, where those have hits on what the GPU had evicted."""
    sums, least = replayer.history.sums, deployment.cache.num_blocks
    extra = sums.reported_cached_tokens - sums.predicted_cached_tokens
    if not least or deployment.offload or deployment.cache.slots or extra <= NOTABLE * sums.reported_prompt_tokens:
        return None
    reported = {report.index: report.reported for report in replayer.history.reports if report.reported is not None}

    def errors(blocks: int) -> list[int]:
        ours = replayer.shares(Change(setup=replace(deployment, offload=plain_tier(deployment, blocks)))) or {}
        return [ours[index].cached_tokens - theirs for index, theirs in reported.items()]

    # In steps of 1% of the GPU's pool. The smallest that hits as much as the server did.
    sizes = range(least, max(2 * most, 2 * least), max(least // 100, 1))
    blocks = sizes[min(bisect_left(sizes, True, key=lambda size: sum(errors(size)) >= 0), len(sizes) - 1)]
    fits = sum(map(abs, errors(blocks))) <= _LEFT_BY_A_FIT * sums.mispredicted_tokens
    return plain_tier(deployment, blocks) if fits else None
