"""An offload tier of another server: what its events and that server's metrics tell of its size."""

import math
from collections.abc import Sequence
from typing import Literal

from engine import events as ev
from inspector.sources.attach.address import PublishedBy, TierSize
from inspector.sources.attach.chains import Chains
from inspector.sources.attach.wire import BlockEvent, RemoveEvent, StoreEvent
from inspector.view.validation import MOST_BLOCKS


class Tier:
    def __init__(self, medium: str, chains: Chains) -> None:
        self.chains, self.is_in_memory = chains, medium.upper().startswith("CPU")
        self.has_evicted = self.has_outlived_reset = False
        # By default vLLM gives no size, and names a chunk by its last block. A chunk's GPU blocks then divide the
        # depth of each such block.
        self._is_bare, self._blocks_per_chunk = False, 0

    def take(self, events: Sequence[BlockEvent], gpu: Chains | None) -> None:
        for event in events:
            if isinstance(event, RemoveEvent):
                self.has_evicted = True
            elif not event.block_size:
                depths = map(gpu.depth_of, event.hashes) if gpu else ()
                self._is_bare, self._blocks_per_chunk = True, math.gcd(self._blocks_per_chunk, *depths)

    def was_emptied(self, events: Sequence[BlockEvent]) -> bool:
        """A reset's event does not say if it was for the tiers too. It was if one stores again what it had."""
        if not self.has_outlived_reset:
            return False
        removed = {value for event in events if isinstance(event, RemoveEvent) for value in event.hashes}
        stored = {value for event in events if isinstance(event, StoreEvent) for value in event.hashes}
        return any(value in self.chains for value in stored - removed)

    def size(self, gpu: Chains, told: TierSize, *, is_partial: bool) -> ev.Resized:
        """Where the metrics do not give it, a tier that has had to evict is as large as the most that it held."""
        if self._is_bare:
            self.chains.block_size = told.chunk or gpu.block_size * (self._blocks_per_chunk or 1)
        num_blocks = told.tokens // self.chains.block_size if self.is_in_memory else 0
        if not num_blocks and self.has_evicted and not (is_partial or self.has_outlived_reset):
            num_blocks = self.chains.most_held
        return ev.Resized(self.chains.block_size, min(num_blocks, MOST_BLOCKS))


def offload_rules(
    tiers: Sequence[Tier], block_size: int, told: TierSize, server: PublishedBy | None
) -> ev.OffloadRules | None:
    """For replays. A tier of unknown size that has never evicted has had room for all."""
    in_memory = next((tier for tier in tiers if tier.is_in_memory), None)
    if not (in_memory or told.tokens):
        return None
    tokens, chunk = told.tokens, told.chunk or block_size
    if in_memory and not tokens:
        chunk = math.lcm(in_memory.chains.block_size, block_size)
        tokens = in_memory.chains.most_held * in_memory.chains.block_size if in_memory.has_evicted else 0
    backend: Literal["native", "hicache"] = "hicache" if server is PublishedBy.SGLANG else "native"
    blocks = max(tokens, chunk) // block_size if tokens else MOST_BLOCKS
    return ev.OffloadRules(blocks, chunk, backend, has_disk=not all(tier.is_in_memory for tier in tiers))
