"""A file's bytes as lines of text, whatever its encoding, and within limits of size."""

import io
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from engine.errors import UserError

MAX_RECORD_CHARS = 64 * 2**20
TOO_LARGE = f"The record is larger than the limit of {MAX_RECORD_CHARS // 2**20} MiB."
# A small compressed file can hold terabytes of either, so past these the whole file is refused.
_MOST_BLANK_CHARS, _MOST_LINE_CHARS = 2**20, 2**30
# Formats are told apart by this many characters.
_HEAD_CHARS = 2**18
# Less than the limit on blank space, so that a longer run of it is noticed.
_BLOCK_CHARS = 2**17

_ENDINGS = ("\n", "\r")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Record(Struct, frozen=True):
    line: int
    value: Any = None
    # Why it could not be read.
    problem: str | None = None


def encoding_problem(text: str) -> str | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return f"The byte 0x{ord(found[0]) & 0xFF:02x} is not UTF-8, so the encoding is unknown. Save the file as UTF-8."


class TextStream:
    """Every line ending reads as a newline. Bytes that do not decode are left for `encoding_problem` to find."""

    def __init__(self, text: io.TextIOWrapper, name: str) -> None:
        self._text, self._name = text, name
        # Set when the input ends before its time. What came before is still good.
        self.damage: str | None = None
        self.lines_read = 0
        self._blank_chars = self._line_chars = self._block_chars = 0
        self._unread = deque[str]()
        chars = 0
        while chars < _HEAD_CHARS and (line := self._from_file()):
            self._unread.append(line)
            chars += len(line)
        # The beginning, for telling formats apart. Reading starts from it all the same.
        self.head = "".join(map(_with_newline, self._unread))[: 4 * _HEAD_CHARS]

    def read(self, chars: int) -> str:
        """Whole lines, until there are this many characters. A line past the size limit comes in pieces."""
        lines = []
        while chars > 0 and (line := self.raw_line()):
            lines.append(_with_newline(line))
            chars -= len(line)
        return "".join(lines)

    def lines(self, *, keep_endings: bool = False) -> Iterator[str | None]:
        """Each line with its ending, or None for a line past the size limit, which is never held whole."""
        while line := self.raw_line():
            is_whole = len(line) <= MAX_RECORD_CHARS or line.endswith(_ENDINGS)
            yield (line if keep_endings else _with_newline(line)) if is_whole else None
            while line and not line.endswith(_ENDINGS):
                line = self.raw_line()

    @staticmethod
    def empty() -> "TextStream":
        return TextStream(io.TextIOWrapper(io.BytesIO(), "utf-8"), "")

    @property
    def is_utf8(self) -> bool:
        return self._text.encoding.startswith("utf-8")

    def read_ahead(self) -> None:
        """Lets `raw_lines` read in large blocks. Damage in a compressed file would cost all of such a block."""
        self._block_chars = _BLOCK_CHARS

    def put_back(self, text: str) -> None:
        self._unread.extendleft(reversed(io.StringIO(text, newline="").readlines()))
        self.lines_read -= _count_lines(text)

    def raw_line(self) -> str:
        """With its ending as it is. Empty at the end of the file."""
        line = self._unread.popleft() if self._unread else self._from_file()
        self.lines_read += line.endswith(_ENDINGS)
        return line

    def raw_lines(self, chars: int) -> str:
        """One line, or more if that is quicker. Only the last can end after this many characters."""
        if self._unread or not self._block_chars:
            return self.raw_line()
        text = self._from_file(min(max(chars, 0), self._block_chars))
        self.lines_read += _count_lines(text)
        return text

    def _from_file(self, chars: int = 0) -> str:
        """This many characters, and the rest of their line."""
        try:
            line = "" if self.damage else self._text.read(chars) + self._text.readline(MAX_RECORD_CHARS + 1)
        except Exception as error:  # each compression library has errors of its own
            self.damage = f"The file is damaged or cut short here, and the rest is lost: {error}"
            return ""
        self._blank_chars = self._blank_chars + len(line) if line.isspace() else 0
        self._line_chars = 0 if line.endswith(_ENDINGS) else self._line_chars + len(line)
        if self._blank_chars > _MOST_BLANK_CHARS:
            raise UserError(
                f"{self._name} has more blank space in a row than the limit of {_MOST_BLANK_CHARS >> 20} MiB."
            )
        if self._line_chars > _MOST_LINE_CHARS:
            raise UserError(f"{self._name} has a line longer than the limit of {_MOST_LINE_CHARS >> 30} GiB.")
        return line


def _count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _with_newline(line: str) -> str:
    return line.rstrip("\r\n") + "\n" if line.endswith(("\r\n", "\r")) else line


@contextmanager
def as_text(source: io.BufferedReader, name: str) -> Iterator[TextStream]:
    encoding = json.detect_encoding(source.peek(8))
    text = io.TextIOWrapper(source, encoding, "surrogateescape" if "8" in encoding else "surrogatepass", newline="")
    try:
        yield TextStream(text, name)
    finally:
        text.detach()
