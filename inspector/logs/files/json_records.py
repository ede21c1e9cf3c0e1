"""JSON values from a stream: one a line, pretty-printed, run together, or in arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any

from inspector.logs.files.stream import MAX_RECORD_CHARS, TOO_LARGE, Record, TextStream, encoding_problem

MAX_DEPTH = 100
TOO_DEEP = f"The record is nested deeper than the limit of {MAX_DEPTH} levels."

# Also byte-order marks left by joining files, and the separators of JSON text sequences.
_GAP = re.compile(r"[\s,\ufeff\x1e]*")
# A list of token ids or of messages is one record. Any other list is a list of records.
_ONE_RECORD = re.compile(r'\[\s*(?:\d|\{\s*(?:"content"\s*:\s*"(?:[^"\\]++|\\.)*+"\s*,\s*)?"role"\s*:)', re.IGNORECASE)
_OPENS_ARRAY = re.compile(r'\[\s*[\[\]{"]')
_INDENT = re.compile(r"[ \t]*")
# An error this near the buffer's end may only mean that a literal or an escape is cut there.
_LOOKAHEAD = 256


def parse(text: str) -> Any:
    """JSON that is held in a string. Raises ValueError."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if _too_deep(value, text):
        raise ValueError(TOO_DEEP)
    return value


def _too_deep(value: Any, text: str) -> bool:
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


class JsonRecords:
    """Holds one record's text at a time, so a file that is one huge array reads like any other."""

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self._line = 1
        # The spaces before this record, if it began its line.
        self._indent: str | None = ""
        self._in_array = False

    def __iter__(self) -> Iterator[Record]:
        while self._skip_gap():
            text, at = self._text, self._at
            if self._in_array and text[at] == "]":
                self._in_array = False
                self._advance(at + 1)
            elif not self._in_array and _OPENS_ARRAY.match(text, at) and not _ONE_RECORD.match(text, at):
                self._in_array = True
                self._advance(at + 1)
            else:
                yield self._value()
        if self._in_array and not self._stream.damage:
            yield Record(self._line, problem="The array is never closed, so the file may be cut short.")

    def _fill(self, wanted: int) -> bool:
        """Read until `wanted` characters are ahead. False if there was nothing more."""
        pieces, size = [self._text[self._at :]], len(self._text) - self._at
        while size < wanted and (piece := self._stream.read()):
            pieces.append(piece)
            size += len(piece)
        if len(pieces) > 1:
            self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to
        self._indent = None

    def _skip_gap(self) -> bool:
        if self._text.startswith("\n{", self._at) and len(self._text) - self._at > _LOOKAHEAD:
            # The usual gap.
            self._line, self._at, self._indent = self._line + 1, self._at + 1, ""
            return True
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap is not None
            _, newline, after = gap[0].rpartition("\n")
            indent = after if newline else None if self._indent is None else self._indent + after
            self._advance(gap.end())
            self._indent = indent
            if len(self._text) - self._at >= _LOOKAHEAD or not self._fill(_LOOKAHEAD):
                return self._at < len(self._text)

    def _value(self) -> Record:
        line = self._line
        while True:
            ahead = len(self._text) - self._at
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LOOKAHEAD:
                    if ahead > MAX_RECORD_CHARS:
                        return self._pass_over(TOO_LARGE)
                    if self._fill(min(4 * ahead, MAX_RECORD_CHARS + 1)):
                        continue
                return self._pass_over(self._describe(error))
            except RecursionError:
                return self._pass_over(TOO_DEEP)
            except ValueError:
                return self._pass_over("A number in it has too many digits.")
        source = self._text[self._at : end]
        if (
            not self._in_array
            and source[0] not in "{["
            and self._text[end : end + _LOOKAHEAD].partition("\n")[0].strip()
        ):
            # As in a line of text that happens to begin with a number or a quoted word.
            return self._pass_over("Not valid JSON: text follows the value.")
        self._advance(end)
        if len(source) > MAX_RECORD_CHARS:
            return Record(line, problem=TOO_LARGE)
        problem = TOO_DEEP if _too_deep(value, source) else encoding_problem(source)
        return Record(line, None if problem else value, problem)

    def _describe(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or self._text[error.pos : error.pos + 1] in ("", "\n"):
            return "Not valid JSON: it is cut short, or has a line break inside a string."
        lines_on = self._text.count("\n", self._at, error.pos)
        where = f"line {self._line + lines_on}" if lines_on else f"character {error.pos - self._at + 1}"
        return f"Not valid JSON: {error.msg.removesuffix(' at').lower()} at {where}."

    def _pass_over(self, problem: str) -> Record:
        """Go on at the next line that is not part of the broken record."""
        first, indent = self._line, self._indent
        if indent is None and self._in_array:
            self._in_array = False
            problem += " The rest of the array on this line cannot be read."
        self._next_line()
        last = first
        while indent is not None and self._at < len(self._text):
            spaces = _INDENT.match(self._text, self._at)
            assert spaces is not None
            if len(spaces[0]) <= len(indent) and self._text[spaces.end() : spaces.end() + 1] != "}":
                break
            last = self._line
            self._next_line()
        return Record(first, problem=problem + (f" It runs to line {last}." if last > first else ""))

    def _next_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._at = len(self._text)
            if not self._fill(1):
                return
        self._advance(end + 1)
        self._indent = ""
        if len(self._text) - self._at < _LOOKAHEAD:
            self._fill(_LOOKAHEAD)
