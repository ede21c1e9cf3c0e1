"""Files that hold prompts: logs, exports and recordings."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from engine.errors import UserError


def check_new(*names: str | None) -> None:
    """Call it before any file is made, so that a refusal leaves no empty file behind."""
    paths = [Path(name).expanduser().absolute() for name in names if name]
    for path in paths:
        if os.path.lexists(path):
            raise UserError(f"{path} exists already. Choose another name.")
        if paths.count(path) > 1:
            raise UserError(f"{path} is named twice. Choose another name.")


def close(file: BinaryIO) -> None:
    """For a file that is flushed at each write, where an error has been reported already."""
    with contextlib.suppress(OSError):
        file.close()


def create(name: str) -> BinaryIO:
    """A new file that only its owner can read. An existing file is never touched."""
    try:
        return os.fdopen(os.open(Path(name).expanduser(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
    except FileExistsError:
        raise UserError(f"{name} exists already. Choose another name.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot write {name}: {getattr(error, 'strerror', error)}.") from error
