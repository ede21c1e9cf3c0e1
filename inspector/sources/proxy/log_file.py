"""The proxy's log on disk. It outlasts a restart, a rotation and a full disk."""

import contextlib
import fcntl
import os
import re
import stat
import threading
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path

from engine.errors import UserError
from engine.saved import cache_folder
from inspector.logs.request import PROXY_LOG
from inspector.runtime import private_file
from inspector.sources.proxy.exchange import VERSION

_LINE_START = re.compile(rb'^\{"%s": ?%d, ?"index": ?(\d+)' % (PROXY_LOG.encode(), VERSION), re.MULTILINE)
# Lines are written as replies end, so the highest number is near the end, but not always last.
_TAIL_BYTES = 8 << 20
_KEY_BYTES = 32


class LogFile:
    """Only its owner can read it. A file that is there is added to if it is such a log, and never touched otherwise."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._path, self._warn, self._lock = Path(name).expanduser().absolute(), warn, threading.RLock()
        self._descriptor = self._open()
        size = os.fstat(self._descriptor).st_size
        tail = os.pread(self._descriptor, _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
        self.next_index = max(map(int, _LINE_START.findall(tail)), default=-1) + 1

    def write(self, line: bytes) -> None:
        """All of it, or nothing."""
        with self._lock:
            size = os.fstat(self._descriptor).st_size
            # A proxy that was killed may have left half a line.
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                line = b"\n" + line
            try:
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                os.ftruncate(self._descriptor, size)
                raise

    def reopen(self) -> None:
        with self._lock:
            with contextlib.suppress(OSError):
                if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                    return
            try:
                earlier, self._descriptor = self._descriptor, self._open()
                os.close(earlier)
            except UserError as error:
                self._warn(f"The log goes on in the file that was open. {error}")

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self) -> int:
        with contextlib.ExitStack() as unless_returned:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                unless_returned.callback(os.close, descriptor)
                found = os.fstat(descriptor)
                is_own_file = stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
                if not is_own_file or (found.st_size and not _LINE_START.match(os.pread(descriptor, 64, 0))):
                    raise UserError(f"{self._path} exists already, and is no proxy log of yours. Choose another name.")
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(descriptor, 0o600)
            except BlockingIOError:
                raise UserError(f"Another proxy is writing {self._path}. Choose another name.") from None
            except OSError as error:
                raise UserError(f"Cannot write {self._path}: {error.strerror}.") from error
            unless_returned.pop_all()
            return descriptor


def digest_key(name: str) -> bytes | None:
    """The same at each start with this log, so that equal strings keep equal digests. None if it cannot be kept."""
    path = cache_folder() / "digest.key"
    with contextlib.suppress(OSError, UserError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with private_file.create(str(path)) as file:
            file.write(os.urandom(_KEY_BYTES))
    with contextlib.suppress(OSError):
        if len(secret := path.read_bytes()) == _KEY_BYTES:
            return blake2b(bytes(Path(name).expanduser().resolve()), key=secret).digest()
    return None
