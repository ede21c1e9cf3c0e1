"""opencode's SQLite database. It also holds accounts and keys, so only the tables of sessions and messages are read."""

from collections.abc import Iterator
from contextlib import closing
from io import BytesIO
from pathlib import Path

from engine.errors import UserError
from inspector.logs.errors import NotALog
from inspector.logs.files.json_records import parse
from inspector.logs.files.stream import Record

SQLITE_MAGIC = b"SQLite format 3\0"
_SESSIONS = "SELECT id, parent_id, directory FROM session ORDER BY time_created, id"
_MESSAGES = "SELECT data FROM message WHERE session_id = ? ORDER BY time_created, id"


def opencode_records(file: str | BytesIO, name: str) -> Iterator[Record]:
    """One for each session, as it would be exported. A session's number stands for its line."""
    import sqlite3

    if isinstance(file, BytesIO) or not Path(file).is_file():
        raise UserError(f"{name} is a SQLite database, which cannot be read from a pipe. Pass its path.")
    try:
        with closing(sqlite3.connect(_read_only_uri(Path(file).resolve(), name), uri=True)) as database:
            for number, (session, parent, folder) in enumerate(database.execute(_SESSIONS), 1):
                messages = []
                for (data,) in database.execute(_MESSAGES, (session,)):
                    try:
                        messages.append({"info": parse(data)})
                    except (ValueError, TypeError):
                        yield Record(number, problem="A message of this session is not valid JSON.")
                info = {"id": session, "parent_id": parent, "directory": folder}
                yield Record(number, {"info": info, "messages": messages})
    except sqlite3.Error as error:
        if str(error).startswith("no such"):
            raise NotALog(f"{name} is a SQLite database, without opencode's sessions ({error}).") from error
        raise UserError(f"Cannot read {name}: {error}. If it is compressed, unpack it.") from error


def _read_only_uri(path: Path, name: str) -> str:
    """Even a reader makes the write-ahead log and its index where they are missing, unless it is told not to look."""
    log, index = Path(f"{path}-wal"), Path(f"{path}-shm")
    if log.exists() and index.exists():
        return f"{path.as_uri()}?mode=ro"
    if log.exists() and log.stat().st_size:
        raise UserError(f"{name} has a -wal file but no -shm file. Copy all three, or use `opencode export`.")
    return f"{path.as_uri()}?mode=ro&immutable=1"
