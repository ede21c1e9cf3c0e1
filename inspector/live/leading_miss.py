"""Leading-block misses, and what is known for certain about each."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from engine.cache.keys import matchable_blocks

Cause = Literal["eviction", "isolation", "cleared"]
FirstBlock = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LeadingMiss:
    # None when this block has never been cached.
    cause: Cause | None = None
    # The latest earlier request that had it.
    earlier: int | None = None


class LeadingBlocks:
    """Remembers every first block that has been in the cache."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._clears = 0
        # By block, then by partition: the latest request, and how many clears came before it.
        self._seen: dict[FirstBlock, dict[Hashable, tuple[int, int]]] = {}

    def cached(self, request: int, partition: Hashable, block: FirstBlock) -> None:
        """A request has stored or hit its first block."""
        self.discarded(partition, block)
        self._seen.setdefault(block, {})[partition] = (request, self._clears)

    def discarded(self, partition: Hashable, block: FirstBlock) -> None:
        self._seen.get(block, {}).pop(partition, None)

    def cache_cleared(self) -> None:
        self._clears += 1

    def explain(
        self, partition: Hashable, block: FirstBlock, num_tokens: int, cached_tokens: int
    ) -> LeadingMiss | None:
        """None if the prompt's first block hit, or it is too short to hit."""
        if cached_tokens or not matchable_blocks(num_tokens, self._block_size):
            return None
        senders = self._seen.get(block, {})
        if own := senders.get(partition):
            return LeadingMiss("eviction" if own[1] == self._clears else "cleared", own[0])
        return LeadingMiss("isolation", next(reversed(senders.values()))[0]) if senders else LeadingMiss()


def miss_label(miss: LeadingMiss) -> str:
    return {None: "unseen", "eviction": "evicted", "isolation": "tenant", "cleared": "cleared"}[miss.cause]


def miss_sentence(miss: LeadingMiss) -> str:
    return {
        None: "This first block was never cached before.",
        "eviction": f"#{miss.earlier} began with the same block, but it was evicted since.",
        "isolation": f"#{miss.earlier} began with the same block, but for another tenant or model.",
        "cleared": f"#{miss.earlier} began with the same block, but the cache was cleared since.",
    }[miss.cause]
