"""Opens a file or standard input as bytes, whatever its compression. Its first bytes tell that, and not its name."""

import gzip
import io
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import IO, Any

from engine.errors import UserError
from inspector.logs.samples import path_of

STDIN = "-"
_MOST_PADDING = 2**30
_BUFFER_BYTES = 2**16
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)")
# The second begins a file that pzstd wrote.
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")


def open_raw(file: str | io.BytesIO, name: str) -> AbstractContextManager[IO[bytes]]:
    if isinstance(file, io.BytesIO):
        return file
    try:
        return nullcontext(sys.stdin.buffer) if file == STDIN else path_of(file).open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


@contextmanager
def decompressed(raw: IO[bytes] | io.RawIOBase, name: str) -> Iterator[io.BufferedReader]:
    with ExitStack() as stack:
        buffered: io.BufferedReader = io.BufferedReader(raw, _BUFFER_BYTES)  # type: ignore[arg-type]
        # Closing it would close standard input, which the dashboard goes on to use.
        stack.callback(buffered.detach)
        try:
            source = _decompressed(buffered)
            padding = _skip_padding(source)
        except Exception as error:  # each library has errors of its own
            raise UserError(f"{name} is damaged or cut short: {error}.") from error
        if padding > _MOST_PADDING:
            raise UserError(f"{name} begins with more NUL bytes than the limit of {_MOST_PADDING // 2**30} GiB.")
        yield source


def _decompressed(source: io.BufferedReader) -> Any:
    """Each library's class has `peek` and `read`, as `source` does. No type says so."""
    first = source.peek(16)
    if first.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=source)
    if _BZIP2.match(first):
        import bz2

        return bz2.BZ2File(source)
    if first.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.LZMAFile(source)
    if first.startswith(_ZSTD):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.ZstdFile(source)
    return source


def _skip_padding(source: io.BufferedReader) -> int:
    """A log that was emptied while its server wrote on begins with NUL bytes. UTF-32 begins with at most three."""
    skipped = 0
    while (first := source.peek(4)).startswith(b"\0" if skipped else b"\0\0\0\0") and skipped <= _MOST_PADDING:
        skipped += len(source.read(len(first) - len(first.lstrip(b"\0"))))
    return skipped
