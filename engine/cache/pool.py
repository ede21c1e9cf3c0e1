"""The block pool: refcounts, prefix lookup and LRU eviction, under vLLM's rules.

The engine and the log replay both run this class, so a prediction and a live run cannot differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from engine import events as ev
from engine.cache.free_queue import FreeQueue
from engine.cache.keys import KeyChain, blocks_for, matchable_blocks
from engine.errors import RequestError


@dataclass(slots=True)
class BlockTable:
    """The blocks that one request holds, in position order."""

    request: int
    chain: KeyChain
    blocks: list[int] = field(default_factory=list)
    num_keyed: int = 0
    # How often the cache had been cleared when the request was admitted.
    epoch: int = 0


def check_fits(num_tokens: int, block_size: int, num_blocks: int | None) -> None:
    needed = blocks_for(num_tokens, block_size)
    if num_blocks is not None and needed > num_blocks:
        raise RequestError(
            f"The prompt has {num_tokens:,} tokens and needs {needed:,} blocks, but the pool has "
            f"{num_blocks:,}. Pass --num-blocks {needed} or more."
        )


class BlockPool:
    def __init__(
        self,
        block_size: int,
        num_blocks: int | None,
        emit: Callable[[ev.Event], None] | None = None,
        *,
        empty_first: bool = True,
        on_evict: Callable[[bytes], None] | None = None,
    ) -> None:
        """`num_blocks` counts usable blocks; None is a cache that never evicts.

        Without `empty_first`, a released block with no key waits behind the cached ones, as up to vLLM 0.23.
        """
        if block_size < 1 or (num_blocks is not None and num_blocks < 1):
            raise ValueError("A pool needs at least one block of at least one token.")
        self.block_size = block_size
        self.num_blocks = num_blocks
        self.evictions = 0
        self._emit = emit
        self._on_evict = on_evict
        self._epoch = 0
        self._empty_first = empty_first or num_blocks is None
        self._free = FreeQueue(num_blocks)
        self._refcounts: dict[int, int] = {}
        self._key_of: dict[int, bytes] = {}
        # A recomputed block is a second copy of its key. Copies are kept oldest first.
        self._copies: dict[bytes, dict[int, None]] = {}
        # Kept only when someone listens, for snapshots.
        self._contents: dict[int, ev.CachedBlock] = {}

    def serve(self, chain: KeyChain, prompt_tokens: int, total_tokens: int) -> int:
        """Run one request from start to end, and return the blocks it hit. `chain` includes its output."""
        hit = self.match(chain, prompt_tokens)
        table = self.acquire(0, chain, hit)
        self.grow(table, total_tokens)
        self.release(table)
        return len(hit)

    def match(self, chain: KeyChain, num_tokens: int) -> list[int]:
        """The unbroken run of cached leading blocks. Changes nothing."""
        hit = []
        for key in chain.keys[: matchable_blocks(num_tokens, self.block_size)]:
            copies = self._copies.get(key)
            if copies is None:
                break
            hit.append(next(iter(copies)))
        return hit

    def has_room(self, num_tokens: int, held: Sequence[int], *, hit: bool = False) -> bool:
        """Whether `held` can grow to `num_tokens`. A `hit` is not held yet: its idle blocks count as free."""
        needed = blocks_for(num_tokens, self.block_size) - len(held)
        if hit:
            needed += sum(block not in self._refcounts for block in held)
        return self.num_blocks is None or needed <= len(self._free)

    def acquire(self, request: int, chain: KeyChain, hit: Sequence[int]) -> BlockTable:
        """Start a request's table with the blocks it matched, which can then not be evicted."""
        refcounts = self._refcounts
        for block in hit:
            count = refcounts.get(block, 0)
            if not count:
                self._free.remove(block)
            refcounts[block] = count + 1
        if self._emit and hit:
            self._emit(ev.BlocksHit(request, tuple(hit)))
        return BlockTable(request, chain, list(hit), len(hit), self._epoch)

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        """Hold blocks for the first `num_tokens` tokens, and make the full ones findable.

        They get their keys before their KV is computed, so that requests of one step share them.
        """
        if not self.has_room(num_tokens, table.blocks):
            raise ValueError("The pool has no room; ask has_room first.")
        needed = blocks_for(num_tokens, self.block_size) - len(table.blocks)
        if needed > 0:
            self._allocate(table, needed)
        full = num_tokens // self.block_size
        # After a clear its leading blocks have no keys, so nothing could reach the later ones.
        if full > table.num_keyed and table.epoch == self._epoch:
            self._store(table, full)

    def release(self, table: BlockTable) -> None:
        """Last block first, so that a prompt's tail is evicted before the head that others may share."""
        refcounts = self._refcounts
        blocks = table.blocks[::-1]
        for block in blocks:
            count = refcounts.pop(block) - 1
            if count:
                refcounts[block] = count
            elif block in self._key_of or not self._empty_first:
                self._free.push_back(block)
            else:
                self._free.push_front(block)
        table.blocks.clear()
        table.num_keyed = 0
        if self._emit and blocks:
            self._emit(ev.BlocksReleased(table.request, tuple(blocks)))

    def discard(self, table: BlockTable, num_computed: int) -> None:
        """Take back the keys of blocks whose KV was never written, after a failed step."""
        first = num_computed // self.block_size
        blocks = [block for block in table.blocks[first:] if block in self._key_of]
        for block in blocks:
            self._forget(block)
        table.num_keyed = min(table.num_keyed, first)
        if self._emit and blocks:
            self._emit(ev.BlocksDiscarded(table.request, tuple(blocks)))

    def clear(self) -> None:
        """Forget every key. Running requests keep their blocks, but no later request can hit them."""
        self._epoch += 1
        self._key_of.clear()
        self._copies.clear()
        self._contents.clear()
        self._free.forget_order()
        if self._emit:
            self._emit(ev.CacheCleared())

    def refcounts(self) -> dict[int, int]:
        return dict(self._refcounts)

    def keys(self) -> dict[int, bytes]:
        return dict(self._key_of)

    def free_order(self) -> list[int]:
        return list(self._free)

    def eviction_order(self) -> list[int]:
        return [block for block in self._free.waiting() if block in self._key_of]

    def contents(self) -> tuple[ev.CachedBlock, ...]:
        return tuple(self._contents.values())

    def _allocate(self, table: BlockTable, count: int) -> None:
        blocks = [self._free.pop() for _ in range(count)]
        evicted = [block for block in blocks if block in self._key_of]
        for block in evicted:
            if self._on_evict:
                self._on_evict(self._key_of[block])
            self._forget(block)
        self.evictions += len(evicted)
        self._refcounts.update(dict.fromkeys(blocks, 1))
        table.blocks += blocks
        if self._emit:
            if evicted:
                self._emit(ev.BlocksEvicted(table.request, tuple(evicted)))
            self._emit(ev.BlocksAllocated(table.request, tuple(blocks)))

    def _store(self, table: BlockTable, end: int) -> None:
        chain, positions = table.chain, range(table.num_keyed, end)
        for position in positions:
            block, key = table.blocks[position], chain.keys[position]
            self._key_of[block] = key
            self._copies.setdefault(key, {})[block] = None
        table.num_keyed = end
        if self._emit:
            stored = tuple(
                ev.CachedBlock(
                    block=table.blocks[position],
                    key=chain.keys[position],
                    parent=chain.keys[position - 1] if position else chain.root,
                    position=position,
                    tokens=chain.block_tokens(position),
                )
                for position in positions
            )
            self._contents.update((content.block, content) for content in stored)
            self._emit(ev.BlocksStored(table.request, stored))

    def _forget(self, block: int) -> None:
        key = self._key_of.pop(block)
        copies = self._copies[key]
        del copies[block]
        if not copies:
            del self._copies[key]
        self._contents.pop(block, None)
