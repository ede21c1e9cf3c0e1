"""Figures for the plots: of the latest prompts, and of the whole run."""

from array import array
from collections.abc import Iterable, Mapping
from itertools import pairwise

from msgspec import Struct

from inspector.analysis.first_token import is_hit
from inspector.view.prompts import PromptView


class Series(Struct, frozen=True):
    """Oldest first."""

    rates: list[float]
    occupancy: list[float]
    # In milliseconds, with whether it was a hit's.
    first_tokens: list[tuple[float, bool]]

    @staticmethod
    def of(by_id: Mapping[int, PromptView], count: int) -> "Series":
        prompts = list(by_id.values())[-count:]
        admitted = [(p, p.cached_tokens) for p in prompts if p.cached_tokens is not None]
        return Series(
            [cached / max(p.num_tokens, 1) for p, cached in admitted],
            [p.occupancy for p, _ in admitted if p.occupancy is not None],
            [(p.ttft_ms, is_hit(cached, p.num_tokens)) for p, cached in admitted if p.ttft_ms is not None],
        )


class RunHistory:
    """The hit rate over a whole run, which outlasts the kept prompts. Running sums make a plot's cost constant."""

    def __init__(self) -> None:
        self.requests = array("q")
        self._tokens, self._cached = array("q", [0]), array("q", [0])

    @staticmethod
    def of(prompts: Iterable[PromptView]) -> "RunHistory":
        history = RunHistory()
        for prompt in prompts:
            if prompt.cached_tokens is not None:
                history.add(prompt.id, prompt.num_tokens, prompt.cached_tokens)
        return history

    def add(self, request: int, tokens: int, cached: int) -> None:
        self.requests.append(request)
        self._tokens.append(self._tokens[-1] + tokens)
        self._cached.append(self._cached[-1] + cached)

    def rates(self, columns: int) -> list[float]:
        """The hit rate of each of `columns` equal stretches. With few requests, each takes several columns."""
        edges = [len(self.requests) * column // columns for column in range(columns + 1)] if self.requests else []
        spans = ((start, max(end, start + 1)) for start, end in pairwise(edges))
        return [(self._cached[b] - self._cached[a]) / max(self._tokens[b] - self._tokens[a], 1) for a, b in spans]

    def request_at(self, column: int, columns: int) -> int:
        return self.requests[len(self.requests) * column // columns]

    def column_of(self, request: int, columns: int) -> int | None:
        """The first column that begins at or after this request."""
        if request not in self.requests:
            return None
        return min(-(-self.requests.index(request) * columns // len(self.requests)), columns - 1)
