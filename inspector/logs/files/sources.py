"""Keeps what it takes to read a log's file a second time."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inspector.logs.files.compression import STDIN, decompressed, open_raw
from inspector.logs.samples import path_of
from inspector.runtime.scratch import Scratch


class Source:
    """A pipe can be read only once, so its bytes are kept as they pass."""

    def __init__(self, file: str | io.BytesIO, name: str) -> None:
        self.file, self.name = file, name
        self._kept: Scratch | None = None

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        if self._kept:
            with decompressed(_KeptBytes(self._kept, io.BytesIO()), self.name) as stream:
                yield stream
            return
        with open_raw(self.file, self.name) as raw:
            if self.file == STDIN or isinstance(self.file, io.BytesIO) or not path_of(self.file).is_file():
                self._kept = Scratch()
            with decompressed(_KeptBytes(self._kept, raw) if self._kept else raw, self.name) as stream:
                yield stream


class _KeptBytes(io.RawIOBase):
    """Reads what was kept, and then the rest, which it keeps too."""

    def __init__(self, kept: Scratch, rest: Any) -> None:
        self._kept, self._rest, self._at = kept, rest, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (data := self._kept.read(self._at, len(buffer))):
            self._kept.append(data := self._rest.read(len(buffer)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
