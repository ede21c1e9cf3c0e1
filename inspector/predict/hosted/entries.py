"""The entries of hosted caches that are replayed in step. In a long log, those that lie unused go to disk."""

import sys
import weakref
from collections import OrderedDict
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct, field, msgpack

from engine.errors import WorkError
from inspector.diagnosis.memory import Memory

if TYPE_CHECKING:
    import sqlite3

# A log's table begins with room for this many prefixes in memory, which take about 4 MB.
_FIRST_ROOM = 4096


class Entry(Struct, array_like=True, gc=False):
    size: int
    is_exact: bool
    # From when it can be read, and the key of the whole prompt that wrote it.
    ready: float
    written_by: int
    lifetime: float
    used: float | None


class Stored(Struct, array_like=True, gc=False):
    """What the caches have of one prefix, each by its number."""

    entries: dict[int, Entry] = field(default_factory=dict)
    # Those that store a prefix only once it has been sent twice, and have seen this one.
    seen_by: tuple[int, ...] = ()


class EntryTable:
    def __init__(self, memory: Memory | None) -> None:
        """A live source never ends, so it drops what it has no room for. Without `memory`, there is room for all."""
        self._most = memory.entries if memory else sys.maxsize
        self._uses_disk = memory is not None and memory.branches is not None
        self._room = _FIRST_ROOM if self._uses_disk else self._most
        self._recent = OrderedDict[int, Stored]()
        self._has_spilled = False

    def __getitem__(self, key: int) -> Stored:
        """Change it before asking for another, as it may go to disk then."""
        if stored := self._recent.get(key):
            self._recent.move_to_end(key)
            return stored
        stored = self._recent[key] = self._loaded(key) or Stored()
        if len(self._recent) > self._room:
            oldest, its = self._recent.popitem(last=False)
            if self._uses_disk and (its.entries or its.seen_by):
                self._has_spilled = True
                self._execute("replace into prefixes values (?, ?)", oldest, msgpack.encode(its))
        return stored

    def _loaded(self, key: int) -> Stored | None:
        if not (self._has_spilled and (row := self._execute("select stored from prefixes where key = ?", key))):
            return None
        # It was still in use, so the room grows until it holds all conversations that are going on.
        self._room = min(self._room + 1, self._most)
        return msgpack.decode(row[0], type=Stored)

    def _execute(self, statement: str, *values: object) -> tuple[bytes] | None:
        try:
            row: tuple[bytes] | None = self._database.execute(statement, values).fetchone()
        except self._database.OperationalError as error:
            raise WorkError(f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room.") from error
        return row

    @cached_property
    def _database(self) -> "sqlite3.Connection":
        import sqlite3

        # With no name, it is a temporary file that nothing is left of.
        database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.executescript("pragma journal_mode = off; create table prefixes (key integer primary key, stored)")
        return database
