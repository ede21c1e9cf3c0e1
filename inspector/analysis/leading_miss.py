"""Leading-block misses, and what is known for certain about each. Shared by `analyze` and the dashboard."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from engine.cache.keys import matchable_blocks

Cause = Literal["eviction", "isolation", "cleared"]


@dataclass(frozen=True, slots=True)
class LeadingMiss:
    # None when no earlier prompt began with this block.
    cause: Cause | None = None
    # The latest earlier request that did.
    earlier: int | None = None


class LeadingBlocks:
    """Remembers the first block of every prompt."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._clears = 0
        # By block, then by partition: the latest request, and how many clears came before it.
        self._seen: dict[Hashable, dict[Hashable, tuple[int, int]]] = {}

    def cache_cleared(self) -> None:
        self._clears += 1

    def observe(
        self, request: int, partition: Hashable, first_block: tuple[int, ...], num_tokens: int, cached_tokens: int
    ) -> LeadingMiss | None:
        """Call for each admitted prompt, in order. None if its first block hit, or it is too short to hit."""
        senders = self._seen.setdefault(first_block, {})
        own = senders.pop(partition, None)
        other = next(reversed(senders.values()), None)
        senders[partition] = (request, self._clears)
        if cached_tokens or not matchable_blocks(num_tokens, self._block_size):
            return None
        if own:
            return LeadingMiss("eviction" if own[1] == self._clears else "cleared", own[0])
        return LeadingMiss("isolation", other[0]) if other else LeadingMiss()
