"""The blocks that a prompt would match, without sending it."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

from inspector.view.blocks import BlockView


class Preview(Struct, frozen=True):
    num_tokens: int
    block_size: int
    cached_tokens: int
    # The matched full-attention blocks. Empty for a cache of slots.
    blocks: tuple[int, ...]
    # The editor finds the prompt's block edges from these.
    token_ids: Sequence[int] = ()

    @staticmethod
    def of(
        num_tokens: int, block_size: int, keys: Sequence[bytes], pool: BlockView, group: int | None = 0
    ) -> "Preview":
        wanted = set(keys)
        found = [(b.born, b.content) for b in pool.blocks if b.content is not None and b.content.key in wanted]
        # Of two copies, the pool takes the older.
        cached = {
            content.key: content.block
            for _, content in sorted(found, key=lambda pair: -pair[0])
            if content.group == group
        }
        blocks = tuple(cached[key] for key in takewhile(cached.__contains__, keys))
        return Preview(num_tokens, block_size, len(blocks) * block_size, blocks)
