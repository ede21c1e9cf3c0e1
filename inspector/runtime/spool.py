"""A list that is kept on disk, for a long log's requests and results."""

import zlib
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter, le
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from inspector.runtime.packing import packed, unpacked
from inspector.runtime.scratch import Scratch

T = TypeVar("T")

# A pack is opened whole, so it has at most this many items, and about this many bytes where their size is known.
_PACK_ITEMS, _PACK_BYTES = 1024, 2 << 20
# Items that are appended are packed this many at a time, while they are still in the CPU's cache.
_APPENDED = 128


class Pack(Struct, frozen=True):
    data: bytes
    count: int

    def open(self) -> list[Any]:
        return unpacked(self.data)


class _Ranked(Struct, frozen=True):
    item: Any
    rank: int


class Spool(Sequence[T]):
    """Reading it in order is quick. Each item that is read is a new copy."""

    def __init__(self, scratch: Scratch | None = None) -> None:
        self._scratch = scratch or Scratch()
        # Each pack without its data, where that is on disk, and how many items there are up to its end.
        self._packs: list[tuple[Pack, int, int]] = []
        self._ends = [0]
        self._unpacked: list[T] = []

    def append(self, item: T) -> None:
        self._unpacked.append(item)
        if len(self._unpacked) >= _APPENDED:
            self._flush()

    def add(self, pack: Pack) -> None:
        self._packs.append((replace(pack, data=b""), self._scratch.append(pack.data), len(pack.data)))
        self._ends.append(self._ends[-1] + pack.count)

    def absorb(self, other: "Spool[T]") -> None:
        """`other` must have the same scratch file."""
        self._packs += other._packs
        self._ends += [self._ends[-1] + end for end in other._ends[1:]]

    @property
    def num_packs(self) -> int:
        return len(self._packs)

    @property
    def num_bytes(self) -> int:
        return sum(size for _, _, size in self._packs)

    @property
    def items_per_pack(self) -> int:
        """For new packs of items like these."""
        return min(len(self) * _PACK_BYTES // max(self.num_bytes, 1) + 1, _PACK_ITEMS)

    def packs(self, first: int = 0, last: int | None = None) -> Iterator[Pack]:
        self._flush()
        return (replace(pack, data=self._scratch.read(at, size)) for pack, at, size in self._packs[first:last])

    def __len__(self) -> int:
        return self._ends[-1] + len(self._unpacked)

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(pack.open() for pack in self.packs())

    def __getitem__(self, at: Any) -> Any:
        places = range(len(self))[at]
        return list(self.at(places)) if isinstance(at, slice) else next(self.at([places]))

    def at(self, places: Iterable[int]) -> Iterator[T]:
        """`places` rise. Only the packs that have them are opened."""
        self._flush()
        for number, in_pack in groupby(places, lambda place: bisect_right(self._ends, place) - 1):
            items = next(self.packs(number, number + 1)).open()
            yield from (items[place - self._ends[number]] for place in in_pack)

    def sorted_by(self, keys: Sequence[float]) -> Iterator[T]:
        """A stable sort, with a key for each item. Items are dealt into piles on disk, which are sorted one by one."""
        self._flush()
        ranks, pile_size = iter(ranks_of(keys)), self.items_per_pack
        scratch, piles = Scratch(), defaultdict[int, "array[int]"](lambda: array("q"))
        for pack in self.packs():
            dealt = defaultdict[int, list[_Ranked]](list)
            for ranked in map(_Ranked, pack.open(), ranks):
                dealt[ranked.rank // pile_size].append(ranked)
            for pile, items in dealt.items():
                piles[pile].extend((scratch.append(data := packed(items)), len(data)))
        for pile in range(len(piles)):
            places = zip(piles[pile][::2], piles[pile][1::2], strict=True)
            gathered = chain.from_iterable(unpacked(scratch.read(*place)) for place in places)
            yield from (ranked.item for ranked in sorted(gathered, key=attrgetter("rank")))

    @cached_property
    def portable(self) -> "Portable":
        """Its items as they are now, for a task in another process."""
        return Portable([zlib.compress(pack.data, 1) for pack in self.packs()])

    def _flush(self) -> None:
        if items := self._unpacked:
            self._unpacked = []
            self.add(Pack(packed(items), len(items)))


class Portable(Struct, frozen=True):
    packs: list[bytes]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(unpacked(zlib.decompress(data)) for data in self.packs)


def ranks_of(keys: Sequence[float]) -> "array[int]":
    """Where a stable sort would put each."""
    ranks = array("q", bytes(8 * len(keys)))
    for rank, at in enumerate(sorted(range(len(keys)), key=keys.__getitem__)):
        ranks[at] = rank
    return ranks


def is_sorted(keys: Sequence[float]) -> bool:
    return all(map(le, keys, keys[1:]))


def spooled(items: Iterable[T]) -> Spool[T]:
    spool = Spool[T]()
    for item in items:
        spool.append(item)
    return spool
