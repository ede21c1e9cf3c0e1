"""Cuts JSON Lines into pieces that can be parsed apart from each other."""

import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

from msgspec import Struct

from engine.errors import WorkError
from inspector.logs.files.json_records import JsonRecords, json_lines
from inspector.logs.files.stream import Record, TextStream

PIECE_CHARS = 2 << 20
# Short lines take longer for their size, so a piece also ends after about this many.
_PIECE_LINES = 1000
# A file with no place to cut within this many characters is no JSON Lines, and the rest of it is read in one go.
_MOST_CHARS = 8 * PIECE_CHARS


class Location(Struct, frozen=True):
    path: str
    start: int
    size: int
    checksum: int

    def read(self) -> str:
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.start)
                data = file.read(self.size)
        except OSError:
            data = b""
        if zlib.crc32(data) != self.checksum:
            raise WorkError(
                f"A worker cannot read {self.path}, or it changed while it was read. Put it where every worker finds "
                "it under that path, or pipe it to `analyze -`, which sends them its text."
            )
        return data.decode(errors="surrogateescape")


class FilePiece(Struct, frozen=True):
    first_line: int
    text: str | None
    # None where the file's bytes are not its text in UTF-8, as when it is compressed.
    location: Location | None

    def records(self) -> Iterator[Record]:
        text = self.location.read() if self.text is None and self.location else self.text or ""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # A byte that was no UTF-8 is still none.
        lines = BytesIO(text.encode(errors="surrogatepass"))
        return json_lines(lines, self.first_line, JsonRecords(TextStream.empty(), text, self.first_line))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker reads its own part of the file, so only the location is sent."""
        return FilePiece, (self.first_line, None if self.location else self.text, self.location)


def pieces(stream: TextStream, file: object) -> Iterator[FilePiece]:
    """What it cannot cut is left in the stream."""
    path, start = _plain_path(file) if stream.is_utf8 else None, 0
    if path:
        stream.read_ahead()
    while stream.head.lstrip().startswith("{"):
        first_line = stream.lines_read + 1
        if not (text := _piece_text(stream)):
            return
        data = text.encode(errors="surrogateescape") if path else b""
        yield FilePiece(first_line, text, Location(path, start, len(data), zlib.crc32(data)) if path else None)
        start += len(data)


def _plain_path(file: object) -> str | None:
    """None unless its bytes begin as its text does. A compressed file's do not, nor those of one with a BOM."""
    if not (isinstance(file, str) and (path := Path(file).resolve()).is_file()):
        return None
    with path.open("rb") as raw:
        return str(path) if raw.read(1) == b"{" else None


def _piece_text(stream: TextStream) -> str:
    """Within one JSON value, no line that ends an object is followed by one that begins another."""
    lines, chars, last = list[str](), 0, stream.lines_read + _PIECE_LINES
    while line := stream.raw_lines(room := PIECE_CHARS - chars if stream.lines_read < last else 0):
        if room <= 0 and line.startswith("{") and lines[-1].endswith(("}\n", "}\r\n")):
            stream.put_back(line)
            break
        lines.append(line)
        if (chars := chars + len(line)) > _MOST_CHARS:
            stream.put_back("".join(lines))
            return ""
    return "".join(lines)
