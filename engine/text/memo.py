"""Memos that are bounded by the text they hold. `lru_cache` counts entries, and a prompt can be of any size."""

from collections.abc import Callable
from typing import Any, TypeVar

from cachebox import LRUCache

T = TypeVar("T")
# What an entry costs beside its text, in characters.
_ENTRY = 50


def text_cache(chars: int) -> "LRUCache[str, Any]":
    """A text longer than the bound is kept alone."""
    return LRUCache(chars, getsizeof=lambda text, _: min(len(text) + _ENTRY, chars))


def by_text(chars: int) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    def decorate(compute: Callable[[str], T]) -> Callable[[str], T]:
        known = text_cache(chars)

        # cachebox's own decorator takes five times as long, and this is called for every line of every prompt.
        def remembered(text: str) -> T:
            value: T | None = known.get(text)
            if value is None:
                value = known[text] = compute(text)
            return value

        return remembered

    return decorate
