"""A file or standard input as text, whatever its compression and encoding."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from msgspec import Struct

from engine.errors import UserError
from inspector.logs.samples import SAMPLE, sample_path

STDIN = "-"
MAX_RECORD_CHARS = 64 * 2**20
TOO_LARGE = f"The record is larger than the limit of {MAX_RECORD_CHARS // 2**20} MiB."
# Formats are told apart by this many characters.
_HEAD_CHARS = 2**18

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"PAR1": "a Parquet file. Export it as JSON Lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in: zstdcat FILE | prefix-inspect analyze -",
    b"\xfd7zXZ": "compressed with xz. Pipe it in: xzcat FILE | prefix-inspect analyze -",
    b"BZh9": "compressed with bzip2. Pipe it in: bzcat FILE | prefix-inspect analyze -",
    b"\x80": "a pickle or another binary format. A pickle can run code, so none is loaded: export JSON Lines",
}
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

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text
        # Set when the input ends before its time. What came before is still good.
        self.damage: str | None = None
        self.lines_read = 0
        self._unread = io.StringIO()
        # The beginning, for telling formats apart. Reading starts from it all the same.
        self.head = self.read(_HEAD_CHARS)
        self._unread, self.lines_read = io.StringIO(self.head), 0

    def read(self, chars: int) -> str:
        """Whole lines, until there are this many characters. A line past the size limit comes in pieces."""
        lines = []
        while chars > 0 and (line := self._line()):
            lines.append(line)
            chars -= len(line)
        return "".join(lines)

    def lines(self) -> Iterator[str | None]:
        """Each line with its newline, or None for one past the size limit, which is never held whole."""
        while line := self._line():
            yield line if len(line.removesuffix("\n")) <= MAX_RECORD_CHARS else None
            while line and not line.endswith("\n"):
                line = self._line()

    def _line(self) -> str:
        line = self._unread.readline(MAX_RECORD_CHARS + 1)
        try:
            line = line or ("" if self.damage else self._text.readline(MAX_RECORD_CHARS + 1))
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            self.damage = f"The file is damaged or cut short here, and the rest is lost: {error}"
        self.lines_read += line.endswith("\n")
        return line


def _open(file: str | io.BytesIO) -> IO[bytes]:
    if isinstance(file, io.BytesIO):
        return file
    is_sample = file.startswith(SAMPLE) and not Path(file).exists()
    return (sample_path(file.removeprefix(SAMPLE)) if is_sample else Path(file)).open("rb")


@contextmanager
def open_text(file: str | io.BytesIO, name: str) -> Iterator[TextStream]:
    with ExitStack() as stack:
        try:
            raw: IO[bytes] = sys.stdin.buffer if file == STDIN else stack.enter_context(_open(file))
        except OSError as error:
            way_out = "Pass the files in it." if isinstance(error, IsADirectoryError) else "Check the path."
            raise UserError(f"Cannot read {name}: {error.strerror}. {way_out}") from error
        # These wrappers would close standard input, which the dashboard goes on to use.
        buffered = io.BufferedReader(cast(io.RawIOBase, raw))
        stack.callback(buffered.detach)
        source = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered
        try:
            first = source.peek(8)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{name} is damaged or cut short: {error}.") from error
        for magic, what in _NOT_TEXT.items():
            if first.startswith(magic):
                raise UserError(f"{name} is {what}.")
        encoding = json.detect_encoding(first)
        text = io.TextIOWrapper(source, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
        stack.callback(text.detach)
        stream = TextStream(text)
        if "\0" in stream.head.partition("\n")[0]:
            raise UserError(f"{name} is a binary file, not a log. Export it as JSON Lines, CSV or text.")
        yield stream
