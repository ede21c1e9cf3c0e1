"""Files that hold prompts: logs, exports and recordings."""

import os
from pathlib import Path
from typing import BinaryIO

from engine.errors import UserError


def create(name: str) -> BinaryIO:
    """A new file that only its owner can read. One that exists is never touched."""
    try:
        return os.fdopen(os.open(Path(name).expanduser(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
    except FileExistsError:
        raise UserError(f"{name} exists already. Choose another name.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot write {name}: {getattr(error, 'strerror', error)}.") from error
