"""One line of progress on standard error, for a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_SECONDS = 0.1
_ERASE = "\r\x1b[K"


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    drawn, stage = 0.0, ""

    def show(text: str) -> None:
        nonlocal drawn, stage
        # Counts are throttled. A new stage may last long, so it shows at once.
        if time.monotonic() - drawn > _REDRAW_SECONDS or text[:7] != stage:
            drawn, stage = time.monotonic(), text[:7]
            print(f"{_ERASE}{text}{'…' if text else ''}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(_ERASE, end="", file=sys.stderr, flush=True)
