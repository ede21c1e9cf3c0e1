"""A request as the scheduler and the caches see it."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct

from engine import events as ev
from engine.cache.keys import KeyChain, matchable_blocks


class SlotOptions(Struct, frozen=True, omit_defaults=True):
    """What a request can ask of llama-server's cache, under that server's names."""

    id_slot: int | None = None
    cache_prompt: bool = True


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    # The keys of its prompt and reply. In a replay they may run ahead of `num_tokens`.
    chain: KeyChain
    # Its prompt, and the reply so far.
    num_tokens: int
    slot_options: SlotOptions | None = None
    # The most tokens that it may hit, as when it asks for the logprobs of those after them.
    max_hit: int = sys.maxsize
    prompt_tokens: int = field(init=False)
    # Leading tokens that hit, or that a step has been given to compute.
    num_computed: int = 0
    # What it hit when it was first admitted, which is what a server reports.
    cached_tokens: int = 0
    preemptions: int = 0
    # What it had before those preemptions, and did not get back from the cache.
    recomputed_tokens: int = 0
    # Decoding steps to come that ask nothing of the cache. Its counts of tokens include them already.
    idle_steps: int = 0
    # A clock sets this while the result of its prompt's forward pass is still to come.
    is_in_pass: bool = False
    # None unless it is running.
    table: "BlockTable | None" = None

    def __post_init__(self) -> None:
        self.prompt_tokens = self.num_tokens

    def matchable(self, block_size: int) -> int:
        """The most blocks that it can hit."""
        return min(matchable_blocks(self.num_tokens, block_size), self.max_hit // block_size)

    def extend(self, token_ids: Collection[int]) -> None:
        self.chain.extend(token_ids)
        self.num_tokens += len(token_ids)


@dataclass(slots=True, eq=False)
class BlockTable:
    """One request's place in a cache."""

    sequence: Sequence
    # How many of its leading blocks can be hit. After a lookup, that is the length of its hit.
    num_keyed: int = 0
    # In position order.
    blocks: list[int] = field(default_factory=list)
    # Whether it holds those blocks, which it does from `admit` to `release`.
    held: bool = False
    # How often the cache had been cleared when it was looked up.
    epoch: int = 0
    # Only a cache of slots has one.
    choice: ev.SlotChoice | None = None

    def content(self, block: int, position: int, group: int = 0) -> ev.CachedBlock:
        chain = self.sequence.chain
        parent = chain.keys[position - 1] if position else chain.root
        return ev.CachedBlock(block, chain.keys[position], parent, position, chain.block_tokens(position), group)

    def stored(self, start: int, end: int) -> ev.BlocksStored:
        """The event for its blocks at these positions."""
        return ev.BlocksStored(self.sequence.id, tuple(map(self.content, self.blocks[start:end], range(start, end))))
