"""Gives each request of a log its one number."""


class Numbering:
    """The proxy numbers requests as they arrive and logs them as they end, so its numbers are kept."""

    def __init__(self) -> None:
        self.next_index = 0
        # The proxy's numbers that were given out, and the latest that we gave to a request that had none.
        self._taken, self._last_assigned = set[int](), -1
        self.begin_file()

    def begin_file(self) -> None:
        # What the proxy's numbers are counted from. The pieces of a rotated log keep theirs.
        self._base, self._before_file = 0, (self.next_index, self._last_assigned)

    def forget_file(self) -> None:
        """It was no log after all, so the next file gets its numbers."""
        self.next_index, self._last_assigned = self._before_file

    def take(self, proxy_index: int | None) -> int:
        index = self.next_index
        if proxy_index is not None:
            if self._base + proxy_index in self._taken or self._base + proxy_index <= self._last_assigned:
                # Logs were joined, and the next one begins here.
                self._base = self.next_index
            self._taken.add(index := self._base + proxy_index)
        else:
            self._last_assigned = index
        self.next_index = max(self.next_index, index + 1)
        return index
