"""Keeps the interpreter's own pauses from falling between a key and its repaint."""

import gc
import sys
import time

# Some of Textual's garbage has cycles. With a full history, finding it takes a quarter of a second.
_FULL_SECONDS = 120.0


def tune_interpreter() -> None:
    """Call this once the modules are loaded."""
    # A full collection would otherwise walk every object that they have made.
    gc.freeze()
    gc.set_threshold(20_000, 10, 1_000_000)
    # The threads that read keys and write frames get the interpreter only if it is held this long without a break,
    # and folding lets go of it for a moment at each poll of a socket.
    sys.setswitchinterval(0.0002)


class Collector:
    """Collects garbage a little at a time.

    Folding events frees as many objects as it makes, so Python's own trigger would let young objects pile up for one
    long collection.
    """

    def __init__(self) -> None:
        self._full_at = time.monotonic()

    def after_slice(self, *, busy: bool) -> None:
        if time.monotonic() - self._full_at > _FULL_SECONDS:
            gc.collect()
            self._full_at = time.monotonic()
        elif busy:
            gc.collect(1)
