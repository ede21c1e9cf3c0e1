"""Memos that are bounded by the text they hold. `lru_cache` counts entries, and a prompt can be of any size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Generic, TypeVar, cast

T = TypeVar("T")
K = TypeVar("K")
# What an entry costs beside its text, in characters.
_ENTRY = 50


class Recent(Generic[K, T]):
    """A memo of what was used lately. No value may be None.

    An LRU cache grows to its limit. This one's size follows the live conversations, however long the log is.
    """

    def __init__(self, span: int | None) -> None:
        """An entry stays for at least half of `span` after its last use, and at most all. With None, for ever."""
        self._span, self._counted = span, 0
        self._young: dict[K, T] = {}
        self._old: dict[K, T] = {}

    def count_uses(self, uses: int) -> None:
        """Advances its clock. The unit is that of `span`, such as requests."""
        self._counted += uses
        if self._span is not None and 2 * self._counted > self._span:
            self._old, self._young, self._counted = self._young, {}, uses

    def get(self, key: K) -> T | None:
        if (value := self._young.get(key)) is None and (value := self._old.pop(key, None)) is not None:
            self._young[key] = value
        return value

    def get_or_make(self, keys: Sequence[K], make: Callable[[list[K]], Iterable[T]]) -> list[T]:
        """`make` gets the distinct keys that are not known, all at once."""
        found = list(map(self._young.get, keys))
        lacking = list(compress(count(), map(is_, found, repeat(None))))
        values = {key: self._old.pop(key, None) for key in dict.fromkeys(map(keys.__getitem__, lacking))}
        new = [key for key, value in values.items() if value is None]
        values.update(zip(new, make(new), strict=True))
        self._young.update(cast(dict[K, T], values))
        for at in lacking:
            found[at] = values[keys[at]]
        return cast(list[T], found)

    def setdefault_all(self, keys: Sequence[K], values: Iterable[T]) -> Iterator[T]:
        return map(self._young.setdefault, keys, map(self._old.pop, keys, values))

    def update(self, entries: Mapping[K, T]) -> None:
        self._young.update(entries)


def by_text(chars: int) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    """Remembers a function's results for up to `chars` characters of text, and a longer text for a short while.

    An LRU cache that weighs its entries takes four times as long, and this is called for every line of every prompt.
    """

    def decorate(compute: Callable[[str], T]) -> Callable[[str], T]:
        young, old, held = dict[str, T](), dict[str, T](), 0

        def remembered(text: str) -> T:
            nonlocal young, old, held
            if (value := young.get(text)) is None:
                if (value := old.get(text)) is None:
                    value = compute(text)
                if 2 * held > chars:
                    young, old, held = {}, young, 0
                young[text] = value
                held += len(text) + _ENTRY
            return value

        return remembered

    return decorate
