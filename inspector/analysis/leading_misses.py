"""The requests whose first block missed, in a form that is small enough for a million of them."""

from array import array
from collections import defaultdict
from itertools import chain

from inspector.diagnosis.cause import FindingKey
from inspector.diagnosis.miss_report import Confirmed, MissReport


class LeadingMisses:
    def __init__(self) -> None:
        # The indexes of those that the cache failed, and of the others by the changes in their text.
        self._of_cache = array("q")
        self._by_changes = defaultdict[frozenset[FindingKey], "array[int]"](lambda: array("q"))

    def add(self, report: MissReport) -> None:
        diagnosis = report.diagnosis
        changes = frozenset(cause.finding_key(diagnosis.application) for cause, tokens in diagnosis.losses if tokens)
        (self._of_cache if report.cache_losses else self._by_changes[changes]).append(report.index)

    def split(self, confirmed: Confirmed) -> tuple[list[int], list[int]]:
        """The indexes of those that have a cause, and of those whose text is first seen. Both are in rising order."""
        avoidable, first_seen = [self._of_cache], list["array[int]"]()
        for changes, indexes in self._by_changes.items():
            (avoidable if any(key in confirmed for key in changes) else first_seen).append(indexes)
        return sorted(chain(*avoidable)), sorted(chain(*first_seen))
