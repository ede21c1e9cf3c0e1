"""Reads JSON Lines as they are written."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from inspector.logs.files.json_records import parse
from inspector.logs.files.pieces import PIECE_CHARS, FilePiece
from inspector.logs.files.stream import MAX_RECORD_CHARS, Record

# This many bytes, at its start and before the place that was reached, tell that a file is still the same.
_REMEMBERED = 512
_OBJECT_LINE = re.compile(rb"^(\0*|\xef\xbb\xbf)\{.*\}\s*$", re.MULTILINE)


def first_lines(file: BinaryIO) -> bytes:
    """Empty unless the file has an object a line. Two are looked at, as a file may begin within a line."""
    file.seek(0)
    head = file.readline(MAX_RECORD_CHARS) + file.readline(MAX_RECORD_CHARS)
    return head.lstrip(b"\0") if _OBJECT_LINE.search(head) and not head.startswith(b"[") else b""


class Tail:
    def __init__(self) -> None:
        self._offset, self._line = 0, 1
        self._edges = b"", b""

    def goes_on_in(self, file: BinaryIO) -> bool:
        """False if the file was emptied or written anew."""
        return self._edges == self._edges_of(file)

    def records(self, file: BinaryIO) -> Iterator[Record]:
        """The new ones. A line that is half written waits for its rest."""
        file.seek(self._offset)
        while data := file.read(PIECE_CHARS) + file.readline(MAX_RECORD_CHARS):
            end = data.rfind(b"\n") + 1
            is_cut = end < len(data) < MAX_RECORD_CHARS and not _is_whole(data[end:])
            data = data[:end] if is_cut else data
            # A log that was emptied while its server wrote on begins with NUL bytes.
            yield from FilePiece(self._line, data.lstrip(b"\0").decode(errors="surrogateescape"), None).records()
            self._offset, self._line = self._offset + len(data), self._line + data.count(b"\n")
            if is_cut:
                break
        self._edges = self._edges_of(file)

    def _edges_of(self, file: BinaryIO) -> tuple[bytes, bytes]:
        size = min(self._offset, _REMEMBERED)
        file.seek(0)
        start = file.read(size)
        file.seek(self._offset - size)
        return start, file.read(size)


def _is_whole(line: bytes) -> bool:
    """Some writers put the line break before the next record."""
    try:
        return line.endswith(b"}") and isinstance(parse(line.decode()), dict)
    except ValueError:
        return False
