"""The figures of some requests: a whole log, a bucket of time, a group or a tenant."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.prices import Bill, Counts, Pricing, reported_counts

K = TypeVar("K")
# A share of the tokens below this is neither a finding nor a disagreement with the server.
NOTABLE = 0.02
# Two tokenizers differ by less than this factor on ordinary text.
OTHER_LENGTH = 1.6


@dataclass(slots=True)
class Sums:
    # As the report has them: predicted, or the server's where nothing is.
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    long_tokens: int = 0
    # What findings cost them.
    lost_tokens: int = 0
    lost_cost: float = 0
    # Of those that have a price, by the server's counts where there are any.
    priced: int = 0
    priced_as_reported: int = 0
    cost: float = 0.0
    cost_without_cache: float = 0.0
    price_guesses: set[str] = field(default_factory=set)
    # Of those that have the server's cached count: its counts, then ours.
    reported: int = 0
    reported_prompt_tokens: int = 0
    reported_cached_tokens: int = 0
    predicted_prompt_tokens: int = 0
    predicted_cached_tokens: int = 0
    differing: int = 0
    # The server's tokens by which each prediction is off, in either direction.
    mispredicted_tokens: float = 0.0

    def add(self, counts: Counts, reported: Counts | None = None, bill: Bill | None = None) -> None:
        self.requests += 1
        self.prompt_tokens += counts.prompt
        self.cached_tokens += counts.read
        self.written_tokens += counts.written
        self.long_tokens += counts.written_long
        if bill:
            self.priced += 1
            self.priced_as_reported += reported is not None
            self.cost += bill.cost
            self.cost_without_cache += bill.without_cache
            self.price_guesses.update(bill.guesses)
        if reported:
            self.reported += 1
            self.reported_prompt_tokens += reported.prompt
            self.reported_cached_tokens += reported.read
            self.predicted_prompt_tokens += counts.prompt
            self.predicted_cached_tokens += counts.read
            self.differing += counts.read != reported.read
            self.mispredicted_tokens += abs(counts.read * reported.prompt / max(counts.prompt, 1) - reported.read)

    def add_report(self, report: MissReport, pricing: Pricing | None = None) -> None:
        request = report.prompt.request
        reported = reported_counts(request, report.counts)
        self.add(report.counts, reported, pricing.billed(request, reported or report.counts) if pricing else None)

    @property
    def uncached_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def billed(self) -> Counts:
        """By the server's counts where there are any, and else by ours."""
        return Counts(
            self.prompt_tokens - self.predicted_prompt_tokens + self.reported_prompt_tokens,
            self.cached_tokens - self.predicted_cached_tokens + self.reported_cached_tokens,
        )

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def reported_rate(self) -> float:
        return self.reported_cached_tokens / max(self.reported_prompt_tokens, 1)

    @property
    def predicted_rate(self) -> float:
        """Over the same requests as `reported_rate`."""
        return self.predicted_cached_tokens / max(self.predicted_prompt_tokens, 1)

    @property
    def disagrees(self) -> bool:
        """Whether the server's counts show that the prediction is wrong."""
        return self.reported > 0 and self.mispredicted_tokens >= NOTABLE * self.reported_prompt_tokens


def sums_by(
    reports: Iterable[MissReport], key: Callable[[MissReport], K], pricing: Pricing | None = None
) -> dict[K, Sums]:
    sums = defaultdict[K, Sums](Sums)
    for report in reports:
        sums[key(report)].add_report(report, pricing)
    return dict(sums)
