"""vLLM's cache: refcounted blocks, found by their keys, and evicted least recently used first."""

from engine import events as ev
from engine.cache.free_queue import FreeQueue
from engine.cache.keys import KeyChain, blocks_for, matchable_blocks
from engine.cache.protocol import BlockTable, Emit, OnEvict
from engine.cache.spec import CacheSpec


class BlockPool:
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, on_evict: OnEvict | None = None) -> None:
        self.spec = spec
        self.evictions = 0
        self._emit = emit
        self._on_evict = on_evict
        self._epoch = 0
        self._free = FreeQueue(spec.num_blocks)
        self._refcounts: dict[int, int] = {}
        self._key_of: dict[int, bytes] = {}
        # A recomputed block is a second copy of its key. Copies are kept oldest first.
        self._copies: dict[bytes, dict[int, None]] = {}
        # Kept only when someone listens, for snapshots.
        self._contents: dict[int, ev.CachedBlock] = {}

    def lookup(self, request: int, chain: KeyChain, num_tokens: int) -> BlockTable:
        hit = []
        for key in chain.keys[: matchable_blocks(num_tokens, self.spec.block_size)]:
            copies = self._copies.get(key)
            if copies is None:
                break
            hit.append(next(iter(copies)))
        return BlockTable(request, chain, len(hit), hit, epoch=self._epoch)

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        if self.spec.num_blocks is None:
            return True
        needed, free = blocks_for(num_tokens, self.spec.block_size), len(self._free)
        if needed <= free:
            return True
        # Hit blocks that nobody holds yet still count as free, so they are no gain.
        held = len(table.blocks) if table.held else sum(map(self._refcounts.__contains__, table.blocks))
        return needed - held <= free

    def admit(self, table: BlockTable) -> None:
        refcounts, table.held = self._refcounts, True
        for block in table.blocks:
            count = refcounts.get(block, 0)
            if not count:
                self._free.remove(block)
            refcounts[block] = count + 1
        if self._emit and table.blocks:
            self._emit(ev.BlocksHit(table.request, tuple(table.blocks)))

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        needed = blocks_for(num_tokens, self.spec.block_size) - len(table.blocks)
        if needed > 0:
            self._allocate(table, needed)
        full = num_tokens // self.spec.block_size
        # After a clear its leading blocks have no keys, so nothing could reach the later ones.
        if full > table.num_keyed and table.epoch == self._epoch:
            self._store(table, full)

    def release(self, table: BlockTable) -> None:
        """Last block first, so that a prompt's tail is evicted before the head that others may share."""
        refcounts, empty_first = self._refcounts, self.spec.kind.reuses_empty_first
        blocks = table.blocks[::-1]
        for block in blocks:
            count = refcounts.pop(block) - 1
            if count:
                refcounts[block] = count
            elif block in self._key_of or not empty_first:
                self._free.push_back(block)
            else:
                self._free.push_front(block)
        table.blocks, table.num_keyed, table.held = [], 0, False
        if self._emit and blocks:
            self._emit(ev.BlocksReleased(table.request, tuple(blocks)))

    def discard(self, table: BlockTable, num_computed: int) -> None:
        first = num_computed // self.spec.block_size
        blocks = [block for block in table.blocks[first:] if block in self._key_of]
        for block in blocks:
            self._forget(block)
        table.num_keyed = min(table.num_keyed, first)
        if self._emit and blocks:
            self._emit(ev.BlocksDiscarded(table.request, tuple(blocks)))

    def clear(self) -> None:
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
        keys = list(map(self._forget, evicted))
        self.evictions += len(evicted)
        self._refcounts.update(dict.fromkeys(blocks, 1))
        table.blocks += blocks
        if self._on_evict and evicted:
            self._on_evict(table.request, keys)
        if self._emit:
            if evicted:
                self._emit(ev.BlocksEvicted(table.request, tuple(evicted)))
            self._emit(ev.BlocksAllocated(table.request, tuple(blocks)))

    def _store(self, table: BlockTable, end: int) -> None:
        start, table.num_keyed = table.num_keyed, end
        for block, key in zip(table.blocks[start:end], table.chain.keys[start:end], strict=True):
            self._key_of[block] = key
            self._copies.setdefault(key, {})[block] = None
        if self._emit:
            stored = table.stored(start, end)
            self._contents.update((content.block, content) for content in stored.blocks)
            self._emit(stored)

    def _forget(self, block: int) -> bytes:
        key = self._key_of.pop(block)
        copies = self._copies[key]
        del copies[block]
        if not copies:
            del self._copies[key]
        self._contents.pop(block, None)
        return key
