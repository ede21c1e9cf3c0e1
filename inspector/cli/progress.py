"""One line of progress on standard error, for a terminal only."""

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
            print(f"{_ERASE}{text}{'…' if text else ''}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(_ERASE, end="", file=sys.stderr, flush=True)
