"""SGLang's cache: a radix tree whose nodes are runs of blocks, which SGLang calls pages.

A prompt enters it after its forward pass, and a reply when it ends.
A running request locks the nodes on its path. Eviction takes whole leaves, the one accessed longest ago first.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence


@dataclass(slots=True, eq=False)
class RadixNode:
    # The root has neither. Keys differ between tenants, so one root serves them all.
    keys: list[bytes]
    blocks: list[int]
    parent: "RadixNode | None"
    accessed: int = 0
    # The running requests that have it on their path.
    locks: int = 0
    # False once its blocks can no longer be hit. They are freed with its last lock.
    cached: bool = True
    # By their first key.
    children: dict[bytes, "RadixNode"] = field(default_factory=dict)


class RadixCache(Cache):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        self.root = RadixNode([], [], None)
        self._clock, self._never_used = count(1), count()
        self._free: list[int] = []
        # Blocks that hold anything, and those of them that could be evicted.
        self._num_used = self._num_evictable = 0
        # For each running request, the end of its locked path, and how many of its blocks are on that path.
        self._paths: dict[BlockTable, tuple[RadixNode, int]] = {}
        # Leaves by access time. An entry goes stale when its node is accessed again, is locked or gains a child.
        self._leaves: list[tuple[int, int, RadixNode]] = []

    def lookup(self, sequence: Sequence) -> BlockTable:
        blocks: list[int] = []
        for node, shared in self._walk(sequence.chain.keys, sequence.matchable(self.spec.block_size)):
            blocks += node.blocks[:shared]
        return BlockTable(sequence, len(blocks), blocks, epoch=self._epoch)

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        needed = blocks_for(num_tokens, self.spec.block_size) - len(table.blocks)
        if not table.held:
            path = self._walk(table.sequence.chain.keys, table.num_keyed)
            needed += sum(shared for node, shared in path if not node.locks)
        return self.spec.num_blocks is None or needed <= self.spec.num_blocks - self._num_used + self._num_evictable

    def admit(self, table: BlockTable) -> None:
        table.held = True
        self._lock(table, self._match(table.sequence.chain.keys, table.num_keyed)[0], table.num_keyed)
        self._emit_blocks(ev.BlocksHit, table, table.blocks)

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        total = blocks_for(num_tokens, self.spec.block_size)
        self._evict(table, total - len(table.blocks))
        self._allocate(table, total)
        if not self.spec.kind.stores_after_pass:
            self.store(table, num_tokens)

    def store(self, table: BlockTable, num_tokens: int) -> None:
        keys, total, full = table.sequence.chain.keys, len(table.blocks), num_tokens // self.spec.block_size
        if table.epoch != self._epoch or not self._paths[table][0].cached:
            # Its leading blocks cannot be hit, so nothing could reach the later ones.
            return
        node, known = self._match(keys, full)
        if known > table.num_keyed:
            # The tree has some of what it computes. SGLang frees the new copy, and shares the tree's.
            copies = table.blocks[table.num_keyed :]
            self._free_blocks(copies)
            self._emit_blocks(ev.BlocksReleased, table, copies)
            table.blocks = [block for part, _ in self._walk(keys, known) for block in part.blocks]
            self._emit_blocks(ev.BlocksHit, table, table.blocks[table.num_keyed :])
            self._allocate(table, total)
        if full > known:
            leaf = RadixNode(keys[known:full], table.blocks[known:full], node, next(self._clock))
            node.children[keys[known]] = leaf
            node, self._num_evictable = leaf, self._num_evictable + full - known
            if self._emit:
                self._emit(table.stored(known, full))
        table.num_keyed = full
        self._lock(table, node, full)

    def discard(self, table: BlockTable, num_computed: int) -> None:
        first = num_computed // self.spec.block_size
        if table.epoch == self._epoch and first < table.num_keyed:
            parent, known = self._match(table.sequence.chain.keys, first)
            if known == first and (child := parent.children.pop(table.sequence.chain.keys[first], None)):
                self._emit_blocks(ev.BlocksDiscarded, table, self._uncache(child))
                self._queue_if_evictable(parent)

    def release(self, table: BlockTable, *, finished: bool) -> None:
        blocks, (node, on_path) = table.blocks[::-1], self._paths.pop(table)
        self._unlock(node)
        self._free_blocks(table.blocks[on_path:])
        self._emit_blocks(ev.BlocksReleased, table, blocks)
        table.blocks, table.num_keyed, table.held = [], 0, False

    def clear(self) -> None:
        self._epoch += 1
        self._uncache(self.root)
        self.root = RadixNode([], [], None)
        if self._emit:
            self._emit(ev.CacheCleared())

    def names(self) -> list[bytes]:
        return [key for node in _subtree(self.root) for key in node.keys]

    def _walk(self, keys: list[bytes], end: int) -> Iterator[tuple[RadixNode, int]]:
        """The nodes that the first `end` keys pass through, each with how many of its blocks they share."""
        node, start = self.root, 0
        while start < end and (child := node.children.get(keys[start])):
            # A key stands for all before it, so the first that differs can be found by halving.
            places = range(min(len(child.keys), end - start))
            if child.keys[places[-1]] == keys[start + places[-1]]:
                shared = len(places)
            else:
                shared = bisect_left(places, True, key=lambda at: child.keys[at] != keys[start + at])
            yield child, shared
            if shared < len(child.keys):
                return
            node, start = child, start + shared

    def _match(self, keys: list[bytes], end: int) -> tuple[RadixNode, int]:
        """The last node of the cached prefix, and its length. It counts as an access, and splits a node it ends in."""
        node, length, now = self.root, 0, next(self._clock)
        for child, shared in list(self._walk(keys, end)):
            child.accessed = now
            self._queue_if_evictable(child)
            node, length = self._split(child, shared) if shared < len(child.keys) else child, length + shared
        return node, length

    def _split(self, node: RadixNode, at: int) -> RadixNode:
        assert node.parent is not None
        head = RadixNode(node.keys[:at], node.blocks[:at], node.parent, next(self._clock), node.locks)
        node.parent.children[head.keys[0]] = head
        node.keys, node.blocks, node.parent = node.keys[at:], node.blocks[at:], head
        head.children[node.keys[0]] = node
        return head

    def _lock(self, table: BlockTable, end: RadixNode, length: int) -> None:
        """Move a request's lock to the path that ends at this node."""
        for node in _path(end):
            self._num_evictable -= 0 if node.locks else len(node.blocks)
            node.locks += 1
        if table in self._paths:
            self._unlock(self._paths[table][0])
        self._paths[table] = (end, length)

    def _unlock(self, end: RadixNode) -> None:
        for node in _path(end):
            node.locks -= 1
            if not node.locks and node.cached:
                self._num_evictable += len(node.blocks)
                self._queue_if_evictable(node)
            elif not node.locks:
                self._free_blocks(node.blocks)

    def _queue_if_evictable(self, node: RadixNode) -> None:
        if self.spec.num_blocks is not None and _is_evictable(node):
            heapq.heappush(self._leaves, (node.accessed, next(self._clock), node))
            # Only evicting pops entries, so a cache that never fills has to drop the stale ones here.
            if len(self._leaves) > 2 * self._num_used:
                leaves = dict.fromkeys(leaf for _, _, leaf in self._leaves if _is_evictable(leaf))
                self._leaves = sorted((leaf.accessed, next(self._clock), leaf) for leaf in leaves)

    def _evict(self, table: BlockTable, needed: int) -> None:
        """Evict leaves until `needed` blocks are free."""
        while self.spec.num_blocks is not None and self.spec.num_blocks - self._num_used < needed:
            accessed, _, leaf = heapq.heappop(self._leaves)
            if leaf.parent and leaf.accessed == accessed and _is_evictable(leaf):
                del leaf.parent.children[leaf.keys[0]]
                self.evictions += len(leaf.blocks)
                self._emit_blocks(ev.BlocksEvicted, table, self._uncache(leaf)[::-1])
                self._queue_if_evictable(leaf.parent)
                if self._listener:
                    self._listener.evicted(table.sequence.id, leaf.keys)

    def _uncache(self, top: RadixNode) -> list[int]:
        """Uncache a node that has been cut off the tree, and all below it. Returns their blocks."""
        blocks = []
        for node in _subtree(top):
            blocks += node.blocks
            node.cached = False
            if not node.locks:
                self._num_evictable -= len(node.blocks)
                self._free_blocks(node.blocks)
        return blocks

    def _allocate(self, table: BlockTable, total: int) -> None:
        if (needed := total - len(table.blocks)) > 0:
            blocks = self._free[: -needed - 1 : -1]
            del self._free[-needed:]
            blocks += islice(self._never_used, needed - len(blocks))
            self._num_used += needed
            table.blocks += blocks
            self._emit_blocks(ev.BlocksAllocated, table, blocks)

    def _free_blocks(self, blocks: list[int]) -> None:
        self._free += reversed(blocks)
        self._num_used -= len(blocks)

    def _emit_blocks(
        self,
        kind: type[ev.BlocksHit | ev.BlocksAllocated | ev.BlocksEvicted | ev.BlocksDiscarded | ev.BlocksReleased],
        table: BlockTable,
        blocks: list[int],
    ) -> None:
        if self._emit and blocks:
            self._emit(kind(table.sequence.id, tuple(blocks)))


def _path(node: RadixNode) -> Iterator[RadixNode]:
    """From this node up to the root, which is left out."""
    while node.parent:
        yield node
        node = node.parent


def _subtree(top: RadixNode) -> list[RadixNode]:
    nodes = [top]
    for node in nodes:
        nodes += node.children.values()
    return nodes


def _is_evictable(node: RadixNode) -> bool:
    return node.parent is not None and node.cached and not node.locks and not node.children
