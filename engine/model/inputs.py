"""A step's numbers, from its tokens to its block tables. They are gathered on the host, and sent in one copy."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

# Enough for most steps, so that the buffer seldom grows.
_FIRST_SIZE = 2**16


class Index(NamedTuple):
    """Consecutive indexes from `start` to `stop`, which are read without a copy, or the inputs that list them."""

    start: int
    stop: int
    is_listed: bool = False

    def bind(self, buffer: Tensor) -> Tensor | slice:
        return buffer[self.start : self.stop] if self.is_listed else slice(self.start, self.stop)


class Inputs:
    def __init__(self, device: torch.device) -> None:
        self.buffer = torch.zeros(_FIRST_SIZE, dtype=torch.int64, device=device)
        self._values = array("q")

    def begin(self, head: bytes = b"") -> None:
        """`head` is for the caller's own use, at the start of the buffer."""
        self._values = array("q", head)

    def add(self, values: list[int]) -> slice:
        """Returns where the buffer will have them."""
        start = len(self._values)
        self._values.fromlist(values)
        return slice(start, len(self._values))

    def add_index(self, values: list[int], *, always_listed: bool = False) -> Index:
        run = range(values[0], values[-1] + 1)
        if not always_listed and len(values) == len(run) and values == list(run):
            return Index(run.start, run.stop)
        place = self.add(values)
        return Index(place.start, place.stop, is_listed=True)

    def send(self) -> None:
        if len(self._values) > len(self.buffer):
            self.buffer = self.buffer.new_zeros(2 * len(self._values))
        self.buffer[: len(self._values)].copy_(torch.frombuffer(self._values, dtype=torch.int64))
