"""Tells which of a user's files have changed. It polls, which works on every file system and for paths to come."""

import glob
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inspector.logs.files.paths import Listed, expand

# SQLite writes to the first, and only now and then to the database itself.
_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")
# Listing many files is slow. Unless one of their folders has changed, it gets this share of the time.
_LISTING_SHARE = 0.005


class Stamp(NamedTuple):
    # The device and inode, which a file keeps when it is renamed.
    identity: tuple[int, int]
    size: int
    changed_ns: int


def stamp_of(path: str) -> Stamp | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (it is called for every file, several times a second)
    except OSError:
        return None
    return Stamp((found.st_dev, found.st_ino), found.st_size, found.st_mtime_ns)


class Changes:
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self._next_listing = paths, 0.0
        self._files: dict[str, Listed] = {}
        self._stamps: dict[str, tuple[Stamp, Stamp | None]] = {}
        self._folders: dict[str, Stamp | None] = {}
        # Files that were rotated out of the paths. Their writer may not have noticed yet.
        self._renamed: dict[str, Listed] = {}

    def poll(self) -> list[tuple[Listed, Stamp]]:
        """At first all files, and then those that are new or have changed."""
        if time.monotonic() >= self._next_listing or any(stamp_of(f) != was for f, was in self._folders.items()):
            self._list()
        changed, before, self._stamps = [], self._stamps, {}
        for path, listed in (self._files | self._renamed).items():
            if stamp := stamp_of(path):
                self._stamps[path] = stamp, stamp_of(f"{path}-wal") if path.endswith(".db") else None
                if self._stamps[path] != before.get(path):
                    changed.append((listed, stamp))
        gone = {stamp.identity for stamp, _ in before.values()} - {one.identity for one, _ in self._stamps.values()}
        for path, (stamp, _) in before.items() if gone else ():
            if stamp.identity in gone and (found := _renamed(path, stamp)):
                self._renamed[found[0]] = Listed(found[0], is_named=False)
                changed.insert(0, (self._renamed[found[0]], found[1]))
        return changed

    def _list(self) -> None:
        began = time.thread_time()
        # A file that is made while they are listed changes its folder after this.
        known = {folder: stamp_of(folder) for folder in self._folders}
        with suppress(OSError):
            found = {str(listed.file): listed for listed in expand(self._paths, may_be_empty=True)}
            self._files = {path: listed for path, listed in found.items() if not path.endswith(_BESIDE_A_DATABASE)}
        parents = set(map(os.path.dirname, self._files))
        folders = {str(folder) for parent in parents for folder in (Path(parent), *Path(parent).parents[:3])}
        self._folders = {folder: known.get(folder) for folder in folders}
        self._next_listing = time.monotonic() + (time.thread_time() - began) / _LISTING_SHARE


def _renamed(path: str, was: Stamp) -> tuple[str, Stamp] | None:
    with suppress(OSError):
        for other in map(str, Path(path).parent.glob(f"{glob.escape(Path(path).stem)}*")):
            if (stamp := stamp_of(other)) and stamp.identity == was.identity:
                return other, stamp
    return None
