"""The files that a command writes."""

import contextlib
import errno
import json
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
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
    """An earlier file stays until the new one is whole. A `private` one holds prompts, so only its owner reads it."""
    try:
        with (
            _replacing(Path(name), private) as descriptor,
            open(descriptor, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as out,
        ):
            out.writelines(lines)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from error


@contextlib.contextmanager
def _replacing(path: Path, private: bool) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        if path.exists() and (not path.is_file() or _is_a_stream(path)):
            # A pipe or a device cannot be replaced, and holds nothing that could be lost.
            stack.callback(os.close, descriptor := os.open(path, os.O_WRONLY | os.O_APPEND))
            yield descriptor
            return
        path = path.resolve()
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        beside = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.part")
        stack.enter_context(_removed_at_the_end(beside))
        descriptor = os.open(beside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        stack.callback(os.close, descriptor)
        if path.exists() and not private:
            beside.chmod(path.stat().st_mode & 0o777)
        yield descriptor
        # Some file systems tell of a full disk only now.
        os.fsync(descriptor)
        beside.replace(path)


@contextlib.contextmanager
def _removed_at_the_end(path: Path) -> Iterator[None]:
    """Also if a signal ends the process, which would run no `finally`. One that is ignored, as by nohup, stays so."""

    def end(number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, number, signal.signal(number, end))
        stack.callback(path.unlink, missing_ok=True)
        yield


def _is_a_stream(path: Path) -> bool:
    """As /dev/stdout is, where that goes to a file."""
    return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))


def write_json_lines(name: str, records: Iterable[object]) -> None:
    write(name, (json.dumps(record) + "\n" for record in records))
