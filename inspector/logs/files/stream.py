"""A file or standard input as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from engine.errors import UserError
from inspector.logs.samples import SAMPLE, sample_path

STDIN = "-"
MAX_RECORD_CHARS = 64 * 2**20
TOO_LARGE = f"The record is larger than the limit of {MAX_RECORD_CHARS // 2**20} MiB."
CHUNK = 2**18

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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

    def __init__(self, source: io.BufferedIOBase, name: str) -> None:
        self._source = source
        # Set when the input ends before its time. What came before is still good.
        self.damage: str | None = None
        self.lines_read = 0
        first = self._bytes()
        for magic, what in _NOT_TEXT.items():
            if first.startswith(magic):
                raise UserError(f"{name} is {what}.")
        encoding = _encoding(first)
        decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if "8" in encoding else "surrogatepass")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        # The beginning, for telling formats apart. Reading starts from it all the same.
        self.head = self._pending = self._decode(first)
        if "\0" in self.head.partition("\n")[0]:
            raise UserError(f"{name} is a binary file, not a log. Export it as JSON Lines, CSV or text.")

    def read(self) -> str:
        """The next piece; empty at the end."""
        text, self._pending = self._pending, ""
        while not text:
            data = self._bytes()
            text = self._decode(data)
            if not data:
                break
        self.lines_read += text.count("\n")
        return text

    def lines(self) -> Iterator[str | None]:
        """Each line with its newline, or None for one past the size limit, which is never held whole."""
        pieces: list[str] = []
        size = 0
        while text := self.read():
            *ended, rest = text.split("\n")
            for piece in ended:
                yield "".join([*pieces, piece, "\n"]) if size + len(piece) <= MAX_RECORD_CHARS else None
                pieces, size = [], 0
            size += len(rest)
            if size <= MAX_RECORD_CHARS:
                pieces.append(rest)
        if size:
            yield "".join(pieces) if size <= MAX_RECORD_CHARS else None

    def _bytes(self) -> bytes:
        data = bytearray()
        try:
            # In small reads, as gzip loses the whole of the one that meets damage.
            while not self.damage and len(data) < CHUNK and (piece := self._source.read1(CHUNK)):
                data += piece
        except (OSError, EOFError, zlib.error) as error:
            self.damage = f"The file is damaged or cut short here, and the rest is lost: {error}"
        return bytes(data)

    def _decode(self, data: bytes) -> str:
        try:
            return self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            self.damage = self.damage or f"The file is not valid {error.encoding} from about here: {error.reason}."
            return ""


def _encoding(first: bytes) -> str:
    for bom, encoding in _BOMS:
        if first.startswith(bom):
            return encoding
    # UTF-16 without its mark: a log begins in ASCII, so every other byte is zero.
    even, odd = first[:16:2], first[1:16:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8-sig"


class _Rewound(io.RawIOBase):
    """A pipe with the bytes that were looked at put back."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._start = self._start or self._rest.read(len(buffer)), b""
        buffer[: len(data)] = data
        return len(data)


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
            magic = raw.read(2)
        except OSError as error:
            way_out = "Pass the files in it." if isinstance(error, IsADirectoryError) else "Check the path."
            raise UserError(f"Cannot read {name}: {error.strerror}. {way_out}") from error
        source: Any = io.BufferedReader(_Rewound(magic, raw))
        yield TextStream(gzip.GzipFile(fileobj=source) if magic == b"\x1f\x8b" else source, name)
