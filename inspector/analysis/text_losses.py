"""What changes in the text cost over a whole long log, gathered without the text."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, FindingKey
from inspector.diagnosis.miss_report import MissReport

# A conversation's first trim is never one that comes often, so three trims in a row already reach this share.
_TRIMS_OFTEN = 1 / 3


def trims_rarely(tokens_of_frequent_trims: int, tokens: int) -> bool:
    return tokens_of_frequent_trims < _TRIMS_OFTEN * tokens


def shared_form(report: MissReport, cause: Cause) -> Hashable:
    """What faults of several applications have in common if they are one, or None.

    Applications are told apart by their opening text. Where that is a document after a question, or a raw prompt,
    one piece of code may well have built them all.
    """
    is_raw = not isinstance(report.prompt.request.prompt, Chat)
    if is_raw or (cause.anchors and cause.kind == "content_moved"):
        return cause.mechanism or cause.kind, cause.where, cause.value_name, cause.anchors and cause.anchors[0]
    return None


class _Kind(NamedTuple):
    mechanism: str
    form: Hashable
    trims: bool
    trims_often: bool


@dataclass(slots=True)
class LossSeries:
    """The losses with one key, or in one form that several applications share."""

    keys: set[FindingKey] = field(default_factory=set)
    # For each loss: its request's place of arrival, its tokens, and the index of the request that it repeats.
    arrivals: "array[int]" = field(default_factory=lambda: array("q"))
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    relatives: "array[int]" = field(default_factory=lambda: array("q"))
    only_trims: bool = True
    often_tokens: int = 0

    def pairs(self) -> Iterator[tuple[int, int]]:
        return zip(self.arrivals, self.tokens, strict=True)

    @property
    def is_compaction(self) -> bool:
        return self.only_trims and trims_rarely(self.often_tokens, sum(self.tokens))


def series_of(report: MissReport, cause: Cause) -> Hashable:
    return shared_form(report, cause) or cause.finding_key(report.diagnosis.application)


class TextLosses:
    def __init__(self) -> None:
        # In order of arrival, the index of each request's previous turn, or -1.
        self.previous = array("q")
        # Each loss as three numbers, which are those of a series.
        self._by_kind = defaultdict[_Kind, "array[int]"](lambda: array("q"))

    def add(self, report: MissReport) -> None:
        """Of every request, in order of arrival."""
        arrival, previous, relative = len(self.previous), report.diagnosis.previous, report.diagnosis.relative
        self.previous.append(-1 if previous is None else previous)
        for cause, tokens in report.diagnosis.losses:
            trims, often = cause.trims and not cause.may_be_chance, report.diagnosis.trims_often
            if tokens:
                kind = _Kind(cause.mechanism or cause.kind, shared_form(report, cause), trims, often)
                self._by_kind[kind].extend((arrival, tokens, relative.index if relative else report.index))

    def series(self, applications: Sequence[int]) -> dict[Hashable, LossSeries]:
        """By `series_of`. `applications` has each request's, in order of arrival."""
        found = defaultdict[Hashable, LossSeries](LossSeries)
        for kind, losses in self._by_kind.items():
            for arrival, tokens, relative in zip(losses[::3], losses[1::3], losses[2::3], strict=True):
                finding_key = applications[arrival], kind.mechanism
                series = found[kind.form or finding_key]
                series.keys.add(finding_key)
                series.arrivals.append(arrival)
                series.tokens.append(tokens)
                series.relatives.append(relative)
                series.only_trims &= kind.trims
                if kind.trims_often:
                    series.often_tokens += tokens
        return dict(found)
