"""Asks a short-lived child process what only transformers knows, so that the caller never pays for importing it."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable

from engine.errors import UserError

_USER_ERROR = 2


def ask_helper(module: str, model: str) -> bytes:
    command = [sys.executable, "-P", "-m", module, model]
    # Nothing is sent on this pipe. The system closes it however we end, which tells the child to end too.
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as child_end, os.fdopen(writer, "wb"):
        child = subprocess.run(command, stdin=child_end, capture_output=True, check=False)
    if child.returncode == 0:
        return child.stdout
    lines = child.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {child.returncode}"]
    raise UserError(lines[-1] if child.returncode == _USER_ERROR else f"Cannot load {model}: {lines[-1]}")


def run_helper(answer: Callable[[str], bytes]) -> int:
    """The child's side. Returns its exit status."""
    # transformers imports torch if it can, which triples its time. Configs and tokenizers are the same without it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        sys.stdout.buffer.write(answer(sys.argv[1]))
    except UserError as error:
        print(error, file=sys.stderr)
        return _USER_ERROR
    return 0


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
