"""The files that a user's paths stand for."""

import glob
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from engine.errors import UserError


class Listed(NamedTuple):
    file: str | BytesIO
    # False for a file that a folder or a pattern brought in, which need not be a log.
    is_named: bool = True


def expand(paths: Iterable[str | BytesIO]) -> Iterator[Listed]:
    for path in paths:
        if isinstance(path, BytesIO) or not _stands_for_others(path):
            yield Listed(path)
            continue
        if Path(path).is_dir():
            found = [Path(path)]
        else:
            found = list(map(Path, glob.glob(str(Path(path).expanduser()), recursive=True)))  # noqa: PTH207
        # A pipe or a device in a folder would never end.
        files = {file for hit in found for file in (hit.rglob("*") if hit.is_dir() else [hit]) if file.is_file()}
        if not files:
            raise UserError(f"{path} holds no file." if found else f"No file matches {path}. Check the path.")
        yield from (Listed(str(file), is_named=False) for file in sorted(files))


def _stands_for_others(path: str) -> bool:
    if path in ("", "-"):
        return False
    try:
        return Path(path).is_dir() or (glob.has_magic(path) and not Path(path).exists())
    except OSError:
        # Opening it gives the message.
        return False
