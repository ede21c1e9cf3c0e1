"""A chat's prompt before it is put together: each message's text, and what the template writes around it."""

from collections.abc import Callable
from itertools import starmap

from msgspec import Struct


class Frame(Struct, frozen=True, eq=False):
    """A tokenizer can take each frame by itself, as the next begins with a special token."""

    before: str
    trim: Callable[[str], str]
    after: str

    def around(self, text: str) -> str:
        return f"{self.before}{self.trim(text)}{self.after}"


class Framed(Struct, frozen=True):
    pieces: list[tuple[Frame, str]]

    def __str__(self) -> str:
        return "".join(starmap(Frame.around, self.pieces))
