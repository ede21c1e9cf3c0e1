"""The server's own counts, where the log has them, against our prediction."""

import operator
from bisect import insort
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from inspector.analysis.finding import NOTABLE
from inspector.diagnosis.miss_report import MissReport

# Two tokenizers differ by less than this factor on ordinary text.
OTHER_LENGTH = 1.6
_LISTED = 20


class Comparison(Struct, frozen=True):
    """Over the requests for which the log has the server's cached tokens."""

    requests: int
    predicted_tokens: int
    predicted_prompt_tokens: int
    reported_tokens: int
    reported_prompt_tokens: int
    # The server's tokens by which each prediction is off, in either direction.
    unexplained_tokens: float
    num_differing: int
    # Largest difference first, and no more than a report lists.
    differing: list[MissReport]

    @property
    def reported_rate(self) -> float:
        return self.reported_tokens / self.reported_prompt_tokens

    @property
    def predicted_rate(self) -> float:
        return self.predicted_tokens / self.predicted_prompt_tokens

    @property
    def agrees(self) -> bool:
        return self.unexplained_tokens < NOTABLE * self.reported_prompt_tokens


class Comparer:
    """Takes reports one at a time, and keeps few of them."""

    def __init__(self) -> None:
        self._sums: list[Any] = [0] * 7
        self._differing: list[MissReport] = []

    def add(self, report: MissReport) -> None:
        if (cached := report.reported) is None:
            return
        # Where the log lacks a prompt's length, ours stands in.
        total = max(report.prompt.request.reported_prompt_tokens or report.prompt_tokens, cached)
        ours, tokens = report.cached_tokens, report.prompt_tokens
        row = 1, ours, tokens, cached, total, abs(ours * total / tokens - cached), ours != cached
        self._sums = list(map(operator.add, self._sums, row))
        if ours != cached:
            insort(self._differing, report, key=lambda one: (-abs(one.cached_tokens - (one.reported or 0)), one.index))
            del self._differing[_LISTED:]

    def result(self) -> Comparison | None:
        fields: list[Any] = [*self._sums, self._differing]
        return Comparison(*fields) if self._sums[0] else None


def compare_with_server(reports: Iterable[MissReport]) -> Comparison | None:
    comparer = Comparer()
    for report in reports:
        comparer.add(report)
    return comparer.result()
