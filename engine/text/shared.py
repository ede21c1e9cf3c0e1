"""A message or a tool that many requests have as one object, so that what is made of it is made only once.

A log repeats a conversation's history and its tools in every turn. The results are kept on the object itself, so they
last as long as some request has it, and need no limit of their own.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class SharedDict(dict[str, Any]):
    """Nobody may change it, nor anything that is made of it."""

    # A template may ask a dict for any other name.
    __slots__ = ("_made_of_it",)
    _made_of_it: dict[Hashable, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return shared, (dict(self),)


def shared(fields: dict[str, Any]) -> SharedDict:
    made = SharedDict(fields)
    made._made_of_it = {}
    return made


def once(compute: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """If the first argument is a `SharedDict`, the result is kept for these arguments, which are passed by position."""

    @wraps(compute)
    def remembered(item: Any, *args: Any) -> Any:
        if type(item) is not SharedDict:
            return compute(item, *args)  # type: ignore[call-arg]
        results, key = item._made_of_it, (compute, args) if args else compute
        try:
            return results[key]
        except KeyError:
            result = results[key] = compute(item, *args)  # type: ignore[call-arg]
            return result

    return remembered  # type: ignore[return-value]
