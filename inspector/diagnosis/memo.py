"""A memo that is bounded by the text it holds. `lru_cache` counts entries, and a prompt can be of any size."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

T = TypeVar("T")

# What an entry costs beside its text.
_ENTRY = 50


def by_text(chars: int) -> Callable[[Callable[[str], T]], Callable[[str], T]]:
    """Keeps two generations of half that many characters. What is used again moves to the newer."""

    def decorate(compute: Callable[[str], T]) -> Callable[[str], T]:
        newer: dict[str, T] = {}
        older: dict[str, T] = {}
        held = 0

        @wraps(compute)
        def remembered(text: str) -> T:
            nonlocal newer, older, held
            if (value := newer.get(text)) is not None:
                return value
            if (value := older.get(text)) is None:
                value = compute(text)
            if 2 * held > chars:
                newer, older, held = {}, newer, 0
            newer[text], held = value, held + len(text) + _ENTRY
            return value

        return remembered

    return decorate
