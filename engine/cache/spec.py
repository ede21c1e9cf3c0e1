"""Everything that decides how a cache behaves. `make_cache` turns it into one."""

from msgspec import Struct

from engine.cache.keys import blocks_for
from engine.cache.kinds import VLLM, CacheKind
from engine.errors import RequestError


class CacheSpec(Struct, frozen=True):
    block_size: int
    # Usable blocks. None for a cache that never evicts.
    num_blocks: int | None = None
    kind: CacheKind = VLLM

    def fitting(self, num_tokens: int) -> int:
        """How many of one request's tokens the whole cache can hold."""
        return num_tokens if self.num_blocks is None else min(num_tokens, self.num_blocks * self.block_size)

    def check_fits(self, num_tokens: int) -> None:
        if self.fitting(num_tokens) < num_tokens:
            needed = blocks_for(num_tokens, self.block_size)
            raise RequestError(
                f"The prompt has {num_tokens:,} tokens and needs {needed:,} blocks, but the pool has "
                f"{self.num_blocks:,}. Pass --num-blocks {needed} or more."
            )
