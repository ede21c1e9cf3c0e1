"""What changes in the text cost over a whole long log, gathered without the text."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inspector.analysis.faults import TRIMS_OFTEN, shared_form
from inspector.diagnosis.cause import Cause, FindingKey
from inspector.diagnosis.miss_report import MissReport


class _Kind(NamedTuple):
    mechanism: str
    form: Hashable
    trims: bool
    trims_often: bool


@dataclass(slots=True)
class Pattern:
    """The losses at one site, or in one form that several applications share."""

    keys: set[FindingKey] = field(default_factory=set)
    # For each loss: its request's place of arrival, its tokens, and the index of the request that it repeats.
    arrivals: "array[int]" = field(default_factory=lambda: array("q"))
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    relatives: "array[int]" = field(default_factory=lambda: array("q"))
    only_trims: bool = True
    often_tokens: int = 0

    @property
    def is_compaction(self) -> bool:
        """As `Fault.is_compaction` decides it."""
        return self.only_trims and self.often_tokens < TRIMS_OFTEN * sum(self.tokens)


def pattern_of(report: MissReport, cause: Cause) -> Hashable:
    return shared_form(report, cause) or cause.finding_key(report.diagnosis.application)


class TextLosses:
    def __init__(self) -> None:
        # In order of arrival, the index of each request's previous turn, or -1.
        self.previous = array("q")
        # Each loss as three numbers, which are those of a pattern.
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

    def patterns(self, applications: Sequence[int]) -> dict[Hashable, Pattern]:
        """By `pattern_of`. `applications` has each request's, in order of arrival."""
        found = defaultdict[Hashable, Pattern](Pattern)
        for kind, losses in self._by_kind.items():
            for arrival, tokens, relative in zip(losses[::3], losses[1::3], losses[2::3], strict=True):
                finding_key = applications[arrival], kind.mechanism
                pattern = found[kind.form or finding_key]
                pattern.keys.add(finding_key)
                pattern.arrivals.append(arrival)
                pattern.tokens.append(tokens)
                pattern.relatives.append(relative)
                pattern.only_trims &= kind.trims
                pattern.often_tokens += tokens * kind.trims_often
        return dict(found)
