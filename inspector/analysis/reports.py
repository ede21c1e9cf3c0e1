"""Every request's report. A long log's are on disk, without their text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from inspector.analysis.tally import Tally
from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.prices import Pricing
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.spool import Spool


class Reports(Mapping[int, MissReport]):
    """By index, in rising order. One that is asked for by its index has its prompt, even in a long log."""

    def __init__(
        self,
        arrived: Sequence[MissReport],
        tally: Tally,
        leading_misses: Sequence[MissReport],
        recall: Callable[[int], TokenizedRequest] | None = None,
        kept_whole: Mapping[int, MissReport] | None = None,
    ) -> None:
        """`arrived` is in order of arrival. `recall` reads a prompt from the log again, by its index."""
        self.arrived, self.tally, self.leading_misses = arrived, tally, leading_misses
        self._recall, self._kept_whole = recall, kept_whole or {}

    @staticmethod
    def of(arrived: Sequence[MissReport], pricing: Pricing | None = None) -> "Reports":
        misses = sorted((report for report in arrived if report.leading_miss), key=lambda report: report.index)
        return Reports(arrived, Tally.of(arrived, pricing), misses)

    def __len__(self) -> int:
        return len(self.arrived)

    def __iter__(self) -> Iterator[int]:
        return map(self.tally.indexes.__getitem__, self.tally.by_index)

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and self.tally.arrival_of(index) is not None

    def __getitem__(self, index: int) -> MissReport:
        if (at := self.tally.arrival_of(index)) is None:
            raise KeyError(index)
        if self._recall is None:
            return self.arrived[at]
        return self._kept_whole.get(index) or replace(self.arrived[at], prompt=self._recall(index))

    def values(self) -> Any:
        """By index. Those of a long log come without their prompts."""
        if isinstance(self.tally.by_index, range):
            return self.arrived
        if isinstance(self.arrived, Spool):
            return self.arrived.sorted_by(self.tally.indexes)
        return [self.arrived[at] for at in self.tally.by_index]
