"""The tokens that something cost each request, in a form that is small enough for a million of them."""

import heapq
import operator
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class Losses(Mapping[int, int]):
    """By the requests' indexes, in rising order."""

    __slots__ = ("_indexes", "_is_sorted", "_tokens")

    def __init__(self, pairs: Iterable[tuple[int, int]] = ()) -> None:
        self._indexes, self._tokens, self._is_sorted = array("q"), array("q"), True
        for index, tokens in pairs:
            self.add(index, tokens)

    @staticmethod
    def total(parts: Iterable["Losses"]) -> "Losses":
        first, *others = [*parts] or [Losses()]
        return Losses(heapq.merge(first.items(), *(part.items() for part in others))) if others else first

    def add(self, index: int, tokens: int) -> None:
        """A request's losses must be added one after another."""
        last = self._indexes[-1] if self._indexes else None
        if index == last:
            self._tokens[-1] += tokens
            return
        self._is_sorted &= last is None or index > last
        self._indexes.append(index)
        self._tokens.append(tokens)

    def __len__(self) -> int:
        return len(self._indexes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sorted())

    def __getitem__(self, index: int) -> int:
        tokens: int | None = self.get(index)
        if tokens is None:
            raise KeyError(index)
        return tokens

    def get(self, index: int, default: Any = None) -> Any:
        at = bisect_left(indexes := self._sorted(), index)
        return self._tokens[at] if at < len(indexes) and indexes[at] == index else default

    # Those of `Mapping` would look up each index.
    def items(self) -> Any:
        return zip(self._sorted(), self._tokens, strict=True)

    def values(self) -> Any:
        return map(operator.itemgetter(1), self.items())

    def _sorted(self) -> "array[int]":
        if not self._is_sorted:
            order = sorted(range(len(self)), key=self._indexes.__getitem__)
            self._indexes, self._tokens = (array("q", map(a.__getitem__, order)) for a in (self._indexes, self._tokens))
            self._is_sorted = True
        return self._indexes
