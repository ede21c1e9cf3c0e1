"""Everything that decides how a cache behaves. `make_cache` turns it into one."""

import sys
from bisect import bisect_right

from msgspec import Struct

from engine.cache.groups import FULL, MAMBA, Group, Groups, Keeps
from engine.cache.keys import blocks_for
from engine.cache.kinds import VLLM, CacheKind
from engine.errors import RequestError
from engine.events import SlotRules

# The state that a request resumed from, a checkpoint, and its running state.
_MOST_STATES = 3


class CacheSpec(Struct, frozen=True):
    block_size: int
    # Usable blocks. None for a cache that never evicts. With slots, it is llama-server's context size.
    num_blocks: int | None = None
    kind: CacheKind = VLLM
    groups: Groups = (FULL,)
    # vLLM's limits on one step. None for no limit.
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    # What a block takes on one GPU, where the model's config tells.
    block_bytes: int | None = None
    slots: SlotRules | None = None

    @property
    def is_hybrid(self) -> bool:
        return self.groups != (FULL,)

    @property
    def full_group(self) -> int | None:
        """The first group that has a block for every position."""
        return self.groups.index(FULL) if FULL in self.groups else None

    @property
    def has_states(self) -> bool:
        return MAMBA in self.groups

    def most_held(self, group: Group) -> int:
        """The most blocks of this group that one request holds at a time."""
        if group.keeps is Keeps.WINDOW and self.max_num_batched_tokens:
            return blocks_for(group.window - 1 + self.max_num_batched_tokens, self.block_size) + 1
        return _MOST_STATES if group.keeps is Keeps.STATE else sys.maxsize

    def blocks_needed(self, num_tokens: int) -> int:
        """The smallest cache that is sure to take a request of this length."""
        positions = blocks_for(num_tokens, self.block_size)
        if self.slots:
            return positions * (1 if self.slots.unified else self.slots.count)
        return sum(min(positions, self.most_held(group)) for group in self.groups) if self.is_hybrid else positions

    def fitting(self, num_tokens: int) -> int:
        """How many of one request's tokens the whole cache can hold."""
        if self.num_blocks is None or self.blocks_needed(num_tokens) <= self.num_blocks:
            return num_tokens
        return bisect_right(range(1, num_tokens), self.num_blocks, key=self.blocks_needed)

    def check_fits(self, num_tokens: int) -> None:
        if self.fitting(num_tokens) < num_tokens:
            raise RequestError(self.refusal(num_tokens, num_tokens))

    def refusal(self, num_tokens: int, longest: int) -> str:
        """Why a prompt does not fit, and which size would take the longest of its log."""
        enough = self.blocks_needed(longest)
        others = f", for the longest prompt's {longest:,}" if longest > num_tokens else ""
        if self.slots:
            holds = f"a slot holds {self.fitting(num_tokens):,}"
            return f"The prompt has {num_tokens:,} tokens, and {holds}. Pass --ctx-size {enough} or more{others}."
        mib = blocks_for((enough + self.kind.reserved_blocks) * (self.block_bytes or 0), 2**20)
        memory = f" (--cache-memory {mib}MiB)" if mib else ""
        return (
            f"The prompt has {num_tokens:,} tokens and needs {self.blocks_needed(num_tokens):,} blocks, but the pool "
            f"has {self.num_blocks:,}. Pass --num-blocks {enough} or more{memory}{others}."
        )
