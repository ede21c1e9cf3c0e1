"""vLLM's cache: refcounted blocks, found by their keys, and evicted least recently used first."""

from collections.abc import Collection
from itertools import filterfalse, repeat, takewhile

from engine import events as ev
from engine.cache.free_queue import FreeQueue
from engine.cache.groups import Name
from engine.cache.keys import blocks_for
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence


class BlockPool(Cache):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        self._free = FreeQueue(spec.num_blocks)
        self._refcounts: dict[int, int] = {}
        self._name_of: dict[int, Name] = {}
        # A recomputed block is a second copy of its key. A lookup takes the oldest; the others wait in order.
        self._oldest: dict[Name, int] = {}
        self._copies: dict[Name, dict[int, None]] = {}
        # For snapshots, so it is filled only where events are emitted.
        self._contents: dict[int, ev.CachedBlock] = {}

    def lookup(self, sequence: Sequence) -> BlockTable:
        keys = sequence.chain.keys[: sequence.matchable(self.spec.block_size)]
        hit = list(map(self._oldest.__getitem__, takewhile(self._oldest.__contains__, keys)))
        return BlockTable(sequence, len(hit), hit, epoch=self._epoch)

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        if self.spec.num_blocks is None:
            return True
        needed = blocks_for(num_tokens, self.spec.block_size)
        if table.held:
            return needed == len(table.blocks) or needed - len(table.blocks) <= len(self._free)
        # A hit block saves room only if another request holds it. Otherwise it comes out of the free queue too.
        return needed <= len(self._free) or needed - self._num_held(table.blocks) <= len(self._free)

    def admit(self, table: BlockTable) -> None:
        table.held = True
        self._hold(table.sequence.id, table.blocks)

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        needed = blocks_for(num_tokens, self.spec.block_size) - len(table.blocks)
        if needed > 0:
            table.blocks += self._allocate(table.sequence.id, needed)
        start, full = table.num_keyed, num_tokens // self.spec.block_size
        # After a clear its leading blocks have no keys, so nothing could reach the later ones.
        if full > start and table.epoch == self._epoch:
            table.num_keyed = full
            self._index(table.blocks[start:full], table.sequence.chain.keys[start:full])
            if self._emit:
                self._emit_stored(table.stored(start, full))

    def idle_steps(self, table: BlockTable) -> int:
        # A block is taken for its first token and gets its key with its last. The steps between ask for nothing.
        filled = table.sequence.num_computed % self.spec.block_size
        return self.spec.block_size - 1 - filled if filled else 0

    def release(self, table: BlockTable, *, finished: bool) -> None:
        self._release_blocks(table.sequence.id, table.blocks)
        table.blocks, table.num_keyed, table.held = [], 0, False

    def discard(self, table: BlockTable, num_computed: int) -> None:
        first = num_computed // self.spec.block_size
        self._discard(table.sequence.id, table.blocks[first:])
        table.num_keyed = min(table.num_keyed, first)

    def clear(self) -> None:
        self._epoch += 1
        for index in (self._name_of, self._oldest, self._copies, self._contents):
            index.clear()
        self._free.mark_all_empty()
        if self._emit:
            self._emit(ev.CacheCleared())

    def names(self) -> Collection[Name]:
        return list(self._oldest)

    def refcounts(self) -> dict[int, int]:
        return dict(self._refcounts)

    def keys(self) -> dict[int, Name]:
        return dict(self._name_of)

    def free_order(self) -> list[int]:
        return list(self._free)

    def eviction_order(self) -> list[int]:
        return [block for block in self._free.evictable() if block in self._name_of]

    def contents(self) -> tuple[ev.CachedBlock, ...]:
        return tuple(self._contents.values())

    def _num_held(self, blocks: Collection[int]) -> int:
        return sum(map(self._refcounts.__contains__, blocks))

    def _hold(self, request: int, blocks: Collection[int], group: int = 0) -> None:
        refcounts = self._refcounts
        free = list(filterfalse(refcounts.__contains__, blocks)) if refcounts else blocks
        if len(free) < len(blocks):
            for block in filter(refcounts.__contains__, blocks):
                refcounts[block] += 1
        self._free.remove(free)
        refcounts.update(zip(free, repeat(1)))
        if self._emit and blocks:
            self._emit(ev.BlocksHit(request, tuple(blocks), group))

    def _allocate(self, request: int, count: int, group: int = 0) -> list[int]:
        blocks = self._free.pop(count)
        self._refcounts.update(zip(blocks, repeat(1)))
        evicted = list(filter(self._name_of.__contains__, blocks))
        names = list(map(self._unindex, evicted))
        self.evictions += len(evicted)
        if self._listener and evicted:
            self._listener.evicted(request, names)
        if self._emit:
            if evicted:
                self._emit(ev.BlocksEvicted(request, tuple(evicted)))
            self._emit(ev.BlocksAllocated(request, tuple(blocks), group))
        return blocks

    def _index(self, blocks: list[int], names: Collection[Name]) -> None:
        """From now on a lookup can find them."""
        for block, name in zip(blocks, names, strict=True):
            self._name_of[block] = name
            if self._oldest.setdefault(name, block) != block:
                self._copies.setdefault(name, {})[block] = None

    def _emit_stored(self, stored: ev.BlocksStored) -> None:
        assert self._emit is not None
        self._contents.update((content.block, content) for content in stored.blocks)
        self._emit(stored)

    def _release_blocks(self, request: int, blocks: list[int]) -> None:
        """Last block first, so that a prompt's tail is evicted before the head that others may share."""
        refcounts, free = self._refcounts, []
        for block in reversed(blocks):
            if (count := refcounts.pop(block)) > 1:
                refcounts[block] = count - 1
            else:
                free.append(block)
        if self.spec.kind.reuses_empty_first:
            for block in list(filterfalse(self._name_of.__contains__, free)):
                free.remove(block)
                self._free.push_front(block)
        self._free.push_back(free)
        if self._emit and blocks:
            self._emit(ev.BlocksReleased(request, tuple(reversed(blocks))))

    def _discard(self, request: int, blocks: list[int]) -> None:
        named = [block for block in blocks if block in self._name_of]
        for block in named:
            self._unindex(block)
        if self._emit and named:
            self._emit(ev.BlocksDiscarded(request, tuple(named)))

    def _unindex(self, block: int) -> Name:
        name = self._name_of.pop(block)
        if copies := self._copies.get(name):
            if block not in copies:
                self._oldest[name] = next(iter(copies))
            del copies[block if block in copies else self._oldest[name]]
            if not copies:
                del self._copies[name]
        else:
            del self._oldest[name]
        self._contents.pop(block, None)
        return name
