"""By how much each request's server hit less than it could have, and which earlier request had that prefix."""

from array import array
from collections.abc import Iterator

from msgspec import Struct

from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Provider
from inspector.predict.hosted.rules import rule_book
from inspector.prompts.prices import Counts

# A smaller read says nothing: it is the opening of a template, or is lost in rounding.
_LEAST_EXPECTED = 64
# Providers round to 128 tokens, and our tokenizer is not theirs. Up to this much of a read is no miss.
_ROUNDING, _ROUNDING_SHARE = 256, 0.05


class Shortfall(Struct, frozen=True, gc=False):
    # In the order of arrival.
    arrival: int
    # The index of the request whose prefix it should have read.
    nearest: int
    # Whether it goes on from the whole of that request, as a conversation's next turn does.
    continues: bool
    tokens: int
    is_miss: bool


class Shortfalls:
    """Has an entry for each request that should have hit, whether it did or not."""

    def __init__(self, is_predicted: bool) -> None:
        self._is_predicted = is_predicted
        self._entries = array("q")
        self.missed_tokens = 0

    def add(self, arrival: int, report: MissReport, reported: Counts) -> None:
        nearest, counts = report.diagnosis.nearest, report.counts
        if nearest is None or report.request.is_partial:
            return
        expected = counts.read if self._is_predicted else _possible_read(report)
        if expected < _LEAST_EXPECTED:
            return
        tokens = max(expected - round(reported.read * counts.prompt / reported.prompt), 0)
        # With no rule to go by, even a hit can be well short of the shared prefix.
        slack = min(expected / 2, max(_ROUNDING, _ROUNDING_SHARE * expected)) if self._is_predicted else expected / 2
        is_miss = tokens > slack
        self._entries.extend((arrival, nearest.index, report.diagnosis.previous == nearest.index, tokens, is_miss))
        if is_miss:
            self.missed_tokens += tokens

    def __iter__(self) -> Iterator[Shortfall]:
        for arrival, nearest, continues, tokens, is_miss in zip(*[iter(self._entries)] * 5, strict=True):
            yield Shortfall(arrival, nearest, bool(continues), tokens, bool(is_miss))


def _possible_read(report: MissReport) -> int:
    """What Gemini's implicit cache could have served."""
    request, nearest, shared = report.request, report.diagnosis.nearest, report.diagnosis.shared_tokens
    idle = (request.time or 0) - (nearest.request.time or 0) if nearest else 0
    rules = rule_book().of(Provider.GEMINI, request.model)
    return min(shared, report.prompt_tokens) if shared >= rules.minimum and idle <= rules.lifetime else 0
