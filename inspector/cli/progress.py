"""One line of progress on standard error, for a terminal only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ERASE = "\r\x1b[K"


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    drawn = ""

    def show(text: str) -> None:
        nonlocal drawn
        if text != drawn:
            drawn = text
            # A line that wraps cannot be erased.
            fitted = text[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 2]
            print(f"{_ERASE}{fitted}{'…' if text else ''}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(_ERASE, end="", file=sys.stderr, flush=True)
