"""Every request's report, and what they say of the log as a whole."""

import heapq
import operator
from array import array
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from msgspec.structs import replace

from inspector.analysis.leading_misses import LeadingMisses
from inspector.analysis.losses import Losses
from inspector.analysis.shortfalls import Shortfalls
from inspector.analysis.sums import Sums
from inspector.analysis.switches import Switches
from inspector.analysis.text_losses import TextLosses
from inspector.diagnosis.cause import Cause, Kind, Loss
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.diagnosis.ledger import PROMPT_CHANGED, Ledger
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import Totals
from inspector.prompts.prices import MILLION, Pricing, reported_counts
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.spool import Spool

# The HTML report of a longer log lists the requests with the most uncached tokens.
MOST_WORST = 2000
_MOST_DIFFERING = 20

# Reads the prompts with these indexes from the log again, in order of arrival.
Reread = Callable[[set[int]], Iterable[TokenizedRequest]]


class History(Mapping[int, MissReport]):
    """By index, in rising order. It sums the reports as they come, so that a long log's need not be read again."""

    def __init__(
        self,
        setup: CacheSetup,
        pricing: Pricing | None,
        reread: Reread | None = None,
        explain_index: int | None = None,
        switches: Switches | None = None,
    ) -> None:
        """With `reread`, the reports go to disk without their text, except that of `explain_index`.

        `switches` then sees them while they have it.
        """
        self.switches = switches
        self.setup, self.pricing, self._is_billed = setup, pricing, not setup.facts.is_own_server
        self._cost = self._weight = 0.0
        self.is_whole, self.reread = reread is None, reread
        # In order of arrival. `keyed` stays empty if only reports are added.
        self.reports: list[MissReport] | Spool[MissReport] = [] if self.is_whole else Spool()
        self.keyed: list[KeyedRequest] | Spool[KeyedRequest] = [] if self.is_whole else Spool()
        # Of a long log, the history of the sample that its findings were made from.
        self.sample: History | None = None
        self.leading_misses = LeadingMisses()
        self.sums, self.ledger, self.text_losses = Sums(), Ledger(), TextLosses()
        # Of the calls that have no prompt for this cache, and count as their server reported them.
        self.unreplayed = Sums()
        self.cache_losses = defaultdict[Cause, Losses](Losses)
        # How often requests were preempted, and what each of them computed a second time.
        self.preemptions, self.recomputed = 0, Losses()
        self.offload_tokens = 0
        # Those whose prediction differs most from the server's count, largest difference first.
        self.differing: list[MissReport] = []
        self.shortfalls = Shortfalls(is_predicted=setup.facts.unit is not None)
        self.early_breaks = array("q")
        self.application_tokens = Counter[int]()
        # Each has an entry for each request, in order of arrival. A model is its place in `model_names`.
        self.indexes, self.applications, self.models = array("q"), array("i"), array("i")
        self.model_names: dict[str, int] = {}
        # Candidates for `worst`, and the fewest uncached tokens that another needs.
        self._worst: list[MissReport] = []
        self._least_of_worst = 0
        self._explain_index, self._explained = explain_index, dict[int, MissReport]()

    @staticmethod
    def of(reports: Iterable[MissReport], setup: CacheSetup, pricing: Pricing | None) -> "History":
        history = History(setup, pricing)
        for report in reports:
            history.add(report)
        return history

    def add(self, report: MissReport, keyed: KeyedRequest | None = None) -> None:
        """In order of arrival."""
        if reported := reported_counts(report.prompt.request, report.counts):
            self.shortfalls.add(len(self), report, reported)
        if keyed and not self.is_whole:
            report = self._without_text(report, keyed := keyed.without_text())
        if keyed:
            self.keyed.append(keyed)
        request, counts, application = report.prompt.request, report.counts, report.diagnosis.application
        self.reports.append(report)
        self.indexes.append(request.index)
        self.applications.append(application)
        self.models.append(self.model_names.setdefault(request.model or "", len(self.model_names)))
        self.application_tokens[application] += counts.prompt
        self.sums.add(counts, reported)
        if self.pricing:
            self._cost += self.pricing.cost(request, counts)
        if self._is_billed:
            self._weight += self.setup.price_factors(request).of(counts)
        # A call that has only its length is not in the totals, so it is not in their ledger either.
        for reason, tokens in report.ledger.items() if counts.prompt else ():
            self.ledger[reason] += tokens
        for cause, tokens in report.cache_losses:
            self.cache_losses[cause].add(request.index, tokens)
        self.offload_tokens += report.offload_tokens
        if report.leading_miss:
            self.leading_misses.add(report)
        if report.preemptions:
            self.preemptions += report.preemptions
            self.recomputed.add(request.index, report.recomputed_tokens)
        if report.ledger[PROMPT_CHANGED] and report.early_break:
            self.early_breaks.append(request.index)
        if reported and reported.read != counts.read:
            insort(self.differing, report, key=lambda one: (-abs(one.cached_tokens - (one.reported or 0)), one.index))
            del self.differing[_MOST_DIFFERING:]
        if counts.prompt - counts.read >= self._least_of_worst:
            self._keep_among_worst(report)

    def add_unreplayed(self, requests: Iterable[Request]) -> None:
        for report in map(MissReport.unreplayed, requests):
            self.unreplayed.add_report(report)
            for reason, tokens in report.ledger.items():
                self.ledger[reason] += tokens

    def _without_text(self, report: MissReport, keyed: KeyedRequest) -> MissReport:
        if report.index == self._explain_index:
            self._explained[report.index] = report
        self.text_losses.add(report, self.switches.add(report) if self.switches else None)
        whole = report.diagnosis
        losses = tuple([Loss(_bare_cause(one.kind, one.mechanism), n) for one, n in whole.losses])
        diagnosis = Diagnosis(whole.application, whole.shared_tokens, None, None, losses)
        return replace(report, prompt=keyed.prompt, diagnosis=diagnosis)

    def _keep_among_worst(self, report: MissReport) -> None:
        self._worst.append(report)
        if len(self._worst) > 2 * MOST_WORST:
            self._worst = self.worst
            self._least_of_worst = _uncached(self._worst[-1])[0]

    @property
    def totals(self) -> Totals:
        """As a replay has them, priced by the predicted counts."""
        sums, again = self.sums, sum(self.recomputed.values())
        return Totals(
            sums.prompt_tokens, sums.cached_tokens, again, self.preemptions, self._cost, self._weight, len(self)
        )

    @property
    def paid_tokens(self) -> float:
        """The bill, in tokens at the plain price. A server of one's own pays for those that it computes."""
        return self._weight * MILLION or self.sums.uncached_tokens

    @property
    def worst(self) -> list[MissReport]:
        """Those with the most uncached tokens, most first."""
        return heapq.nlargest(MOST_WORST, self._worst, key=_uncached)

    def arrival_of(self, index: int) -> int | None:
        """A request's place in the order of arrival. Only call it once all reports are added."""
        order, indexes = self._by_index, self.indexes
        if isinstance(order, range):
            at = bisect_left(indexes, index)
        else:
            at = bisect_left(order, index, key=indexes.__getitem__)
        return order[at] if at < len(order) and indexes[order[at]] == index else None

    def application_of(self, index: int | None) -> int | None:
        at = None if index is None else self.arrival_of(index)
        return None if at is None else self.applications[at]

    @cached_property
    def _by_index(self) -> Sequence[int]:
        """The places of arrival, in the order of the requests' indexes. A range if that is the same order."""
        places = range(len(indexes := self.indexes))
        is_same = all(map(operator.lt, indexes, indexes[1:]))
        return places if is_same else array("q", sorted(places, key=indexes.__getitem__))

    def __len__(self) -> int:
        return len(self.indexes)

    def __iter__(self) -> Iterator[int]:
        return map(self.indexes.__getitem__, self._by_index)

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and self.arrival_of(index) is not None

    def __getitem__(self, index: int) -> MissReport:
        """It has its prompt, even in a long log."""
        if (at := self.arrival_of(index)) is None:
            raise KeyError(index)
        report = self._explained.get(index) or self.reports[at]
        if self.reread and report.prompt.num_tokens and not report.prompt.parts:
            [prompt] = self.reread({index})
            return replace(report, prompt=prompt)
        return report

    def values(self) -> Any:
        """Those of a long log come without their prompts."""
        if isinstance(self._by_index, range):
            return self.reports
        if isinstance(self.reports, Spool):
            return self.reports.sorted_by(self.indexes)
        return [self.reports[at] for at in self._by_index]


@cache
def _bare_cause(kind: Kind, mechanism: str) -> Cause:
    """Enough of a cause to tell which finding it is part of."""
    return Cause(kind, "", "", "", mechanism=mechanism)


def _uncached(report: MissReport) -> tuple[int, int]:
    return report.prompt_tokens - report.cached_tokens, -report.index
