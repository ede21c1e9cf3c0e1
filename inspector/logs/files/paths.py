"""The files that a user's paths stand for."""

import glob
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from engine.errors import UserError
from inspector.logs.agents import is_agent, no_session, session_patterns


class Listed(NamedTuple):
    file: str | BytesIO
    # False for a file that a folder or a pattern brought in, which need not be a log.
    is_named: bool = True


def expand(paths: Iterable[str | BytesIO | Listed], *, may_be_empty: bool = False) -> Iterator[Listed]:
    """It looks anew at each call. With `may_be_empty`, a folder, pattern or agent with no file yet is no error."""
    for path in paths:
        if isinstance(path, Listed):
            yield path
            continue
        if isinstance(path, BytesIO) or not (is_agent(path) or _stands_for_others(path)):
            yield Listed(path)
            continue
        if is_agent(path):
            patterns = session_patterns(path)
            found = [hit for pattern in patterns for hit in _matches(pattern) if not hit.is_dir()]
            lack = no_session(path)
        else:
            found = [Path(path)] if Path(path).is_dir() else _matches(str(Path(path).expanduser()))
            lack = UserError(f"{path} holds no file." if found else f"No file matches {path}. Check the path.")
        # A pipe or a device in a folder would never end.
        files = {file for hit in found for file in (hit.rglob("*") if hit.is_dir() else [hit]) if file.is_file()}
        if not (files or may_be_empty):
            raise lack
        yield from (Listed(str(file), is_named=False) for file in sorted(files))


def _matches(pattern: str) -> list[Path]:
    return list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _stands_for_others(path: str) -> bool:
    if path in ("", "-"):
        return False
    try:
        return Path(path).is_dir() or (glob.has_magic(path) and not Path(path).exists())
    except OSError:
        # Opening it gives the message.
        return False
