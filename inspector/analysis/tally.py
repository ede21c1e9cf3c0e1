"""What the reports say of a log as a whole. It is summed as they come, so that a long log's need not be read again."""

import heapq
import operator
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import astuple

from inspector.analysis.losses import Losses
from inspector.analysis.reported import Comparer
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.miss_report import Ledger, MissReport
from inspector.predict.blocks.replay import Totals
from inspector.prompts.prices import Pricing

# The HTML report of a longer log lists those with the most uncached tokens.
MOST_WORST = 2000


@dataclass(slots=True)
class Tenant:
    salt: str | None
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Tally:
    def __init__(self, pricing: Pricing | None = None) -> None:
        self.totals, self.ledger, self.comparer = Totals(0, 0), Ledger(), Comparer()
        self.tenants: dict[str | None, Tenant] = {}
        self.application_tokens = Counter[int]()
        self.cache_losses = defaultdict[Cause, Losses](Losses)
        # What each preempted request computed a second time.
        self.recomputed = Losses()
        # Candidates for `worst`, and the fewest uncached tokens that another needs.
        self._worst: list[MissReport] = []
        self._least_of_worst = 0
        self.early_breaks = array("q")
        # Each has an entry for each request, in order of arrival. A model is its place in `model_names`.
        self.indexes, self.applications, self.models = array("q"), array("i"), array("i")
        self.model_names: dict[str, int] = {}
        # Each model and adapter that has a cache of its own.
        self.partitions: set[tuple[str, str | None]] = set()
        self.longest_prompt, self.most_tokens_per_id = 0, 1
        self._pricing = pricing

    @staticmethod
    def of(reports: Sequence[MissReport], pricing: Pricing | None = None) -> "Tally":
        tally = Tally(pricing)
        tally.add(reports)
        return tally

    def add(self, reports: Sequence[MissReport]) -> None:
        """Reports must be added in order of arrival."""
        (tokens, cached, recomputed, preemptions, cost), names = astuple(self.totals), self.model_names
        for report in reports:
            prompt, size, application = report.prompt, report.prompt_tokens, report.diagnosis.application
            request = prompt.request
            tokens, cached = tokens + size, cached + report.cached_tokens
            tenant = self.tenants.get(request.salt) or self.tenants.setdefault(request.salt, Tenant(request.salt))
            tenant.requests += 1
            tenant.prompt_tokens += size
            tenant.cached_tokens += report.cached_tokens
            self.application_tokens[application] += size
            self.indexes.append(request.index)
            self.applications.append(application)
            self.models.append(names.setdefault(request.model or "", len(names)))
            self.partitions.add((prompt.model, request.adapter))
            if size > self.longest_prompt:
                self.longest_prompt = size
            if prompt.tokens_per_id > self.most_tokens_per_id:
                self.most_tokens_per_id = prompt.tokens_per_id
            for cause, lost in report.cache_losses:
                self.cache_losses[cause].add(request.index, lost)
            if report.preemptions:
                recomputed, preemptions = recomputed + report.recomputed_tokens, preemptions + report.preemptions
                self.recomputed.add(request.index, report.recomputed_tokens)
            if report.ledger.prompt_changed and report.early_break:
                self.early_breaks.append(request.index)
            if self._pricing:
                cost += self._pricing.cost(request, report.counts)
            if request.reported_cached_tokens is not None:
                self.comparer.add(report)
        self.totals = Totals(tokens, cached, recomputed, preemptions, cost)
        self.ledger = Ledger.total([self.ledger, *(report.ledger for report in reports)])
        self._keep_worst(reports)

    @property
    def worst(self) -> list[MissReport]:
        """Those with the most uncached tokens, most first."""
        return heapq.nlargest(MOST_WORST, self._worst, key=_uncached)

    def arrival_of(self, index: int) -> int | None:
        """A request's place in the order of arrival. Only call it once all reports are added."""
        order, indexes = self.by_index, self.indexes
        if isinstance(order, range):
            at = bisect_left(indexes, index)
        else:
            at = bisect_left(order, index, key=indexes.__getitem__)
        return order[at] if at < len(order) and indexes[order[at]] == index else None

    def application_of(self, index: int | None) -> int | None:
        at = None if index is None else self.arrival_of(index)
        return None if at is None else self.applications[at]

    @cached_property
    def by_index(self) -> Sequence[int]:
        """The places of arrival, in the order of the requests' indexes. A range if that is the same order."""
        places = range(len(indexes := self.indexes))
        is_same = all(map(operator.lt, indexes, indexes[1:]))
        return places if is_same else array("q", sorted(places, key=indexes.__getitem__))

    def _keep_worst(self, reports: Iterable[MissReport]) -> None:
        self._worst += [one for one in reports if one.prompt_tokens - one.cached_tokens >= self._least_of_worst]
        if len(self._worst) > 2 * MOST_WORST:
            self._worst = self.worst
            self._least_of_worst = _uncached(self._worst[-1])[0]


def _uncached(report: MissReport) -> tuple[int, int]:
    return report.prompt_tokens - report.cached_tokens, -report.index
