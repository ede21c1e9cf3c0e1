"""Makes the standard streams safe to use, however the command was started."""

import contextlib
import io
import os
import sys
from typing import Any


class _BestEffort(io.FileIO):
    """A warning that cannot be shown must not change the result or the exit code."""

    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def discard_output() -> None:
    """For after a failed write, as what is still buffered would fail again at the exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def make_safe() -> None:
    """A closed one becomes the null device. Otherwise the next file to be opened would take its number."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", encoding="utf-8"))
    if (stream := sys.__stderr__) and stream is sys.stderr and not stream.isatty():
        sys.stderr = io.TextIOWrapper(
            _BestEffort(2, "w", closefd=False), stream.encoding, stream.errors, write_through=True
        )
