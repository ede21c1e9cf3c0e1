"""JSON values from a stream: one a line, pretty-printed, run together, or in arrays.

Libraries parse them. This only finds where each begins, and where to go on after a bad one.
"""

import gc
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from inspector.logs.files.repeated_items import RepeatedItems
from inspector.logs.files.stream import MAX_RECORD_CHARS, TOO_LARGE, Record, TextStream, encoding_problem

MAX_DEPTH = 100
TOO_DEEP = f"The record is nested deeper than the limit of {MAX_DEPTH} levels."
# Between records stand spaces, commas, byte-order marks left by joining files, and JSON sequences' separators.
_NOT_GAP = re.compile(r"[^\s,\ufeff\x1e]")
# A list of token ids or of messages is one record. Any other list is a list of records.
_RECORD_LIST = re.compile(
    r'\[\s*+(?!\{\s*(?:"content"\s*:\s*"(?:[^"\\]++|\\.)*+"\s*,\s*)?"role"\s*:)[\[\]{"]', re.IGNORECASE
)
# Enough to tell those two apart, where a list is spread over lines.
_LOOKAHEAD = 4096
_CHUNK = 2**16
# A shorter line is quicker to read whole than to search for known messages, and so is any chat without tools.
_LONG_LINE = 8000
_DECODER = json.JSONDecoder()


def parse(text: str) -> Any:
    """JSON that is held in a string. Raises ValueError."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if _too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def _too_deep(value: Any, most: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(most):
        # The items of all lists and objects in a level, several times as quickly as a loop finds them.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(item, dict | list) for item in level)


def json_lines(lines: Iterable[bytes], first_line: int, careful: Iterable[Record]) -> Iterator[Record]:
    """The records of `careful`, which is slow. It is not begun for as long as each line is one sound object."""
    for at, line in enumerate(lines):
        try:
            is_of_agent = len(line) >= _LONG_LINE and b'"tool' in line and b'"messages"' in line
            value = _repeated.record(line) if is_of_agent else _decoded(line)
        except (ValueError, RecursionError, msgspec.DecodeError):
            value = None
        # A carriage return ends a line too.
        if type(value) is not dict or len(line) >= MAX_RECORD_CHARS or line.find(b"\r", 0, -2) >= 0:
            yield from islice(careful, at, None)
            return
        yield Record(first_line + at, value)


def _decoded(data: bytes | msgspec.Raw) -> Any:
    # It may stand three levels down in its record, and then the careful way tells whether that is too deep.
    if _too_deep(value := msgspec.json.decode(data), MAX_DEPTH - 3):
        raise ValueError(TOO_DEEP)
    return value


# It outlives a piece of a file, as a conversation does.
_repeated = RepeatedItems(_decoded)


def forget_repeated_items() -> None:
    """Frees their memory, once a log is read."""
    _repeated.forget()


class JsonRecords:
    """Holds little more than one record's text at a time, so a file that is one huge array reads like any other."""

    def __init__(self, stream: TextStream, text: str = "", line: int | None = None) -> None:
        """`text` comes before what the stream has left, and begins at that line."""
        self._stream = stream
        self._text, self._at, self._line = text, 0, line or stream.lines_read + 1
        # The spaces before this record, if it begins its line.
        self._indent: int | None = 0
        self._in_array = False

    def __iter__(self) -> Iterator[Record]:
        while self._skip_gap():
            if self._text[self._at] == "[" and len(self._text) - self._at < _LOOKAHEAD:
                self._read_more(_LOOKAHEAD)
            if self._text[self._at] == "]" if self._in_array else _RECORD_LIST.match(self._text, self._at):
                self._in_array, self._at, self._indent = not self._in_array, self._at + 1, None
            else:
                yield self._record()
        if self._in_array and not self._stream.damage:
            yield Record(self._line, problem="The array is never closed, so the file may be cut short.")

    def _read_more(self, chars: int) -> bool:
        if more := self._stream.read(chars):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _skip_gap(self) -> bool:
        """Returns False at the end of the file."""
        if self._text.startswith("\n{", self._at):
            # The usual gap.
            self._at, self._line, self._indent = self._at + 1, self._line + 1, 0
            return True
        while True:
            found = _NOT_GAP.search(self._text, self._at)
            gap = self._text[self._at : found.start() if found else None]
            self._at, self._line = self._at + len(gap), self._line + gap.count("\n")
            if "\n" in gap or self._indent is not None:
                self._indent = len(gap.rpartition("\n")[2])
            if found or not self._read_more(_CHUNK):
                return bool(found)

    def _record(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # An error in a whole line is real. Any other may only mean that the rest has not been read yet.
                held, may_go_on = len(self._text) - self._at, self._text.find("\n", error.pos) < 0
                if may_go_on and held > MAX_RECORD_CHARS:
                    return self._pass_over(TOO_LARGE)
                if not (may_go_on and self._read_more(3 * held)):
                    return self._pass_over(self._describe(error))
            except (RecursionError, ValueError) as error:
                too_deep = isinstance(error, RecursionError)
                return self._pass_over(TOO_DEEP if too_deep else "A number in it has too many digits.")
        source, line = self._text[self._at : end], self._line
        if not self._in_array and source[0] not in "{[" and self._text[end : end + _LOOKAHEAD].split("\n")[0].strip():
            # As in a line of text that happens to begin with a number or a quoted word.
            return self._pass_over("Not valid JSON: text follows the value.")
        self._at, self._line, self._indent = end, line + source.count("\n"), None
        if len(source) > MAX_RECORD_CHARS:
            return Record(line, problem=TOO_LARGE)
        problem = TOO_DEEP if _too_deep(value) else encoding_problem(source)
        return Record(line, None if problem else value, problem)

    def _describe(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or self._text[error.pos : error.pos + 1] in ("", "\n"):
            return "Not valid JSON: it is cut short, or has a line break inside a string."
        lines_on = self._text.count("\n", self._at, error.pos)
        where = f"line {self._line + lines_on}" if lines_on else f"character {error.pos - self._at + 1}"
        return f"Not valid JSON: {error.msg.removesuffix(' at').lower()} at {where}."

    def _pass_over(self, problem: str) -> Record:
        """Go on at the next line that is not part of the broken record: one that is indented no further."""
        first, indent = self._line, self._indent
        if indent is None and self._in_array:
            self._in_array = False
            problem += " The rest of the array on this line cannot be read."
        while True:
            last = self._line
            while (end := self._text.find("\n", self._at)) < 0 and (more := self._stream.read(1)):
                self._text, self._at = more, 0
            self._at, self._indent = len(self._text) if end < 0 else end, None
            if not self._skip_gap() or indent is None:
                break
            if (self._indent or 0) <= indent and self._text[self._at] != "}":
                break
        return Record(first, problem=problem + (f" It runs to line {last}." if last > first else ""))
