"""A temporary file for what a long log has no room for in memory."""

import tempfile
import weakref

from engine.errors import WorkError

# This many bytes stay in memory, so that a short log touches no disk.
_IN_MEMORY = 1 << 20


class Scratch:
    """The file has no name, so nothing is left behind however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, buffering=0)  # noqa: SIM115 (it lives as long as this)
        self._size = 0
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Returns where it begins."""
        try:
            self._file.seek(start := self._size)
            while self._size - start < len(data):
                self._size += self._file.write(memoryview(data)[self._size - start :])
        except OSError as error:
            raise WorkError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room for the log."
            ) from error
        return start

    def read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)
