"""The blocks that no request holds, in the order they will be reused."""

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain


class FreeQueue:
    """Every operation is O(1) for each block. With no capacity, a new block is made wherever one would be evicted.

    From the front: blocks handed back empty, then blocks never used, then demoted blocks, then cached blocks, least
    recently used first. Blocks never used are only a counter, so a huge pool costs nothing until it fills.
    """

    __slots__ = ("_capacity", "_demoted", "_empty", "_lru", "_used")

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._empty: list[int] = []
        self._used = 0
        self._demoted: OrderedDict[int, None] = OrderedDict()
        self._lru: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._empty) + len(self._never_used()) + len(self._demoted) + len(self._lru)

    def __iter__(self) -> Iterator[int]:
        yield from reversed(self._empty)
        yield from self._never_used()
        yield from self.evictable()

    def evictable(self) -> Iterator[int]:
        """The blocks that came by `push_back`, next to be evicted first."""
        return chain(self._demoted, self._lru)

    def _never_used(self) -> range:
        return range(self._used, self._capacity or 0)

    def pop(self, count: int) -> list[int]:
        blocks = self._empty[: -count - 1 : -1]
        del self._empty[len(self._empty) - len(blocks) :]
        first, self._used = self._used, min(self._used + count - len(blocks), self._capacity or sys.maxsize)
        blocks += range(first, self._used)
        for _ in range(count - len(blocks)):
            blocks.append((self._demoted or self._lru).popitem(last=False)[0])
        return blocks

    def push_front(self, block: int) -> None:
        self._empty.append(block)

    def push_back(self, blocks: Iterable[int]) -> None:
        lru = self._lru
        for block in blocks:
            lru[block] = None

    def remove(self, blocks: Iterable[int]) -> None:
        """Take out evictable blocks, as a request has hit them."""
        lru = self._lru
        for block in blocks:
            del (lru if block in lru else self._demoted)[block]

    def demote(self, block: int) -> None:
        """Move an evictable block ahead of the other cached blocks, but after those demoted before it."""
        self.remove([block])
        self._demoted[block] = None

    def mark_all_empty(self) -> None:
        """The cache was cleared, so the evictable blocks are empty now. They are reused first, in the same order."""
        self._empty.extend(reversed(list(self.evictable())))
        self._demoted.clear()
        self._lru.clear()
