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
    # For each loss: its request's place of arrival, and its tokens.
    arrivals: "array[int]" = field(default_factory=lambda: array("q"))
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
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
        # By place of arrival, the indexes of a diagnosis's `previous`, `relative` and `nearest`, or -1.
        self.previous, self.relatives, self.nearest = array("i"), array("i"), array("i")
        # Each loss as two numbers, which are those of a series.
        self._by_kind = defaultdict[_Kind, "array[int]"](lambda: array("q"))

    def add(self, report: MissReport, previous: int | None) -> None:
        """Of every request, in order of arrival. `previous` is the turn before it on any model, if that is known."""
        arrival, diagnosis = len(self.previous), report.diagnosis
        on_its_model = -1 if diagnosis.previous is None else diagnosis.previous
        self.previous.append(on_its_model if previous is None else max(previous, on_its_model))
        self.relatives.append(diagnosis.relative.request.index if diagnosis.relative else -1)
        self.nearest.append(diagnosis.nearest.request.index if diagnosis.nearest else -1)
        for cause, tokens in diagnosis.losses:
            trims, often = cause.trims and not cause.may_be_chance, diagnosis.trims_often
            if tokens:
                kind = _Kind(cause.mechanism or cause.kind, shared_form(report, cause), trims, often)
                self._by_kind[kind].extend((arrival, tokens))

    def series(self, applications: Sequence[int]) -> dict[Hashable, LossSeries]:
        """By `series_of`. `applications` has each request's, in order of arrival."""
        found = defaultdict[Hashable, LossSeries](LossSeries)
        for kind, losses in self._by_kind.items():
            for arrival, tokens in zip(losses[::2], losses[1::2], strict=True):
                finding_key = applications[arrival], kind.mechanism
                series = found[kind.form or finding_key]
                series.keys.add(finding_key)
                series.arrivals.append(arrival)
                series.tokens.append(tokens)
                series.only_trims &= kind.trims
                if kind.trims_often:
                    series.often_tokens += tokens
        return dict(found)
