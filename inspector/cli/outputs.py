"""The files that a command writes."""

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from engine.errors import UserError


def check_outputs(outputs: Mapping[str, str | None], inputs: Iterable[str | None]) -> None:
    """Before the work, which can be long. `outputs` are by option."""
    taken = {"-" if file == "-" else Path(file).resolve(): f"the input {file}" for file in inputs if file}
    for option, name in outputs.items():
        if name is None:
            continue
        path = Path(name)
        if name == "-" or path.is_dir() or not path.parent.is_dir():
            raise UserError(f"Cannot write {name}. Give {option} a file name in a folder that exists.")
        for other, what in taken.items():
            same = other == path.resolve()
            # Also through a hard link, or a redirect of standard input.
            with contextlib.suppress(OSError):
                same = same or os.path.samestat(path.stat(), other.stat() if isinstance(other, Path) else os.fstat(0))
            if same and (path.is_file() or not path.exists()):
                raise UserError(f"{option} would overwrite {what}. Choose another name.")
        taken[path.resolve()] = f"the output of {option}"


def write(name: str, lines: Iterable[str], *, private: bool = False) -> None:
    """A `private` file holds whole prompts, and is made readable by its owner only."""

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600 if private else 0o666)

    try:
        with open(name, "w", encoding="utf-8", errors="backslashreplace", opener=opener) as out:
            out.writelines(lines)
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from error


def write_json_lines(name: str, records: Iterable[object]) -> None:
    write(name, (json.dumps(record) + "\n" for record in records))
