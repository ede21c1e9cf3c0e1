"""Errors whose message is meant for the user: it names the cause and the way out."""

from collections.abc import Sequence
from typing import SupportsIndex


class UserError(Exception):
    """Unusable input or environment. Shown as a message, never as a traceback."""


class WorkError(UserError):
    """The machine or a worker failed, and the input is not at fault."""


class RequestError(UserError):
    """One request cannot be served. The others go on."""


class TemplateLimitError(UserError):
    """A chat template was stopped. It is no RequestError, as each further request could cost the limit again."""


def checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not 0 < value.__index__() <= 2**31:
        raise UserError(f"{name} is {value!r}; it must be a whole number from 1 to {2**31}.")
    return value.__index__()


def check_choice(name: str, value: str | None, choices: Sequence[str | None]) -> None:
    if value not in choices:
        raise UserError(f"{name} is {value!r}; it must be one of {', '.join(filter(None, choices))}.")


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on CUDA only, and even there not for cuBLAS, so this goes by each allocator's words."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return (" ".join(lines) if lines[0].rstrip().endswith(":") else lines[0])[:300]
