"""What an owner asks first: what the input cost, how it went over time, and for whom. For any kind of report."""

import math
from array import array
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, filterfalse, product
from statistics import median

from msgspec import Struct, field

from engine.errors import UserError
from inspector.logs.log import Log
from inspector.logs.profile import LogProfile
from inspector.logs.request import Request
from inspector.prompts.prices import USUAL_FACTORS, Counts, Pricing, Rates

# The widths of a timeline's buckets, in seconds. The smallest is taken that gives no more than fit a narrow terminal.
_WIDTHS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400)
_MOST_BUCKETS = 64
# With fewer timed requests, no line through them means much.
_LEAST_TIMED = 6
# The slope is taken from so many requests at each end, between those that differ by at least so many tokens.
_SAMPLE, _LEAST_TOKENS = 100, 64


class Row(Struct, frozen=True):
    request: Request
    # As the report has them: predicted, or in a report from usage the server's.
    counts: Counts
    application: int | None = None
    factors: Rates = USUAL_FACTORS
    # What findings cost it, in tokens and in money.
    lost_tokens: int = 0
    lost_cost: float = 0.0
    ttft: float | None = None

    @property
    def true_counts(self) -> Counts:
        """The server's own, where the log has its cached count. If it lacks the prompt's length, ours stands in."""
        request = self.request
        prompt, read = request.reported_prompt_tokens or self.counts.prompt, request.reported_cached_tokens
        if read is None or not prompt:
            return self.counts
        prompt = max(prompt, read)
        written = self.counts.written if request.reported_written_tokens is None else request.reported_written_tokens
        long = self.counts.written_long if request.reported_long_tokens is None else request.reported_long_tokens
        written = min(written, prompt - read)
        return Counts(prompt, read, written, min(long, written))


class Part(Struct, frozen=True):
    """The figures of some requests: a bucket of time, or a group."""

    key: float | str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    lost_tokens: int
    lost_cost: float
    # None where none of them has a price, or the server's counts.
    cost: float | None
    reported_rate: float | None

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)


class Cost(Struct, frozen=True):
    total: float
    without_cache: float
    # The requests that have a price, and how many of them have the server's counts too.
    requests: int
    reported_requests: int
    unpriced_models: list[str]
    is_given: bool


class Prefill(Struct, frozen=True):
    """The time that a server of one's own spent on prompts, by a line through its logged times."""

    seconds_per_token: float
    computed_tokens: int
    prompt_tokens: int


class Overview(Struct, frozen=True):
    cost: Cost | None = None
    prefill: Prefill | None = None
    # Only the buckets that have requests. Each key is its start.
    timeline: list[Part] = field(default_factory=list)
    bucket_seconds: int = 0
    group_by: str | None = None
    # Worst first.
    groups: list[Part] = field(default_factory=list)
    own_server: bool = False


_GROUPS: dict[str, Callable[[Row], str | None]] = {
    "model": lambda row: row.request.adapter or row.request.model,
    "session": lambda row: row.request.session or row.request.thread,
    "tenant": lambda row: row.request.salt or row.request.user,
    "release": lambda row: row.request.release,
    **dict.fromkeys(
        ("app", "application"), lambda row: None if row.application is None else f"application {row.application + 1}"
    ),
}


def overview(
    rows: Iterable[Row], log: Log, pricing: Pricing | None, group_by: str | None, *, own_server: bool
) -> Overview:
    """`rows` are the log's, and are read once."""
    times = array("d", filterfalse(math.isnan, chain(log.representatives.times, LogProfile.of(log.promptless).times)))
    width = _bucket_seconds(min(times), max(times), min(max(len(times) // 2, 4), _MOST_BUCKETS)) if times else 0
    group_of = _grouping([*log.representatives, *log.promptless], group_by) if group_by else None
    whole, first_tokens, unpriced = _Sums(), _FirstTokens(), dict[str, None]()
    buckets, groups = defaultdict[float, _Sums](_Sums), defaultdict[str | None, _Sums](_Sums)
    for row in rows:
        request, counts = row.request, row.true_counts
        # A call with no counts has no known cost. Pricing it at 0 would lower the mean.
        rates = pricing.rates(request, counts.prompt, row.factors) if pricing and counts.prompt else None
        if rates:
            whole.add(row, counts, rates)
        elif pricing and counts.prompt:
            unpriced[request.model or "an unnamed model"] = None
        if request.time is not None:
            buckets[request.time // width * width].add(row, counts, rates)
        if group_of:
            groups[group_of(row)].add(row, counts, rates)
        if own_server:
            first_tokens.add(counts, request.prefill_seconds or row.ttft or request.ttft)
    cost = whole.cost, whole.plain_cost, whole.priced, whole.priced_as_reported, list(unpriced)
    return Overview(
        Cost(*cost, bool(pricing.given)) if pricing and whole.priced else None,
        first_tokens.prefill(),
        [buckets[start].part(start) for start in sorted(buckets)],
        width,
        group_by,
        sorted(
            (sums.part(name) for name, sums in groups.items()),
            key=lambda part: (-part.lost_cost, -part.lost_tokens, part.cached_tokens - part.prompt_tokens),
        ),
        own_server,
    )


def _bucket_seconds(first: float, last: float, most: int) -> int:
    days = math.ceil((last - first) / _WIDTHS[-1] / (most - 2)) * _WIDTHS[-1]
    return next((width for width in _WIDTHS if last // width - first // width < most), days)


def _grouping(requests: Iterable[Request], group_by: str) -> Callable[[Row], str | None]:
    # A log's own field of that name comes first, but for the model, which is read from more places than one.
    if group_by != "model" and any(request.group is not None for request in requests):
        return lambda row: row.request.group
    if group_by not in _GROUPS:
        raise UserError(
            f"No record has the field '{group_by}'. --group-by takes {', '.join(_GROUPS)}, or a field's path."
        )
    return _GROUPS[group_by]


@dataclass(slots=True)
class _Sums:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    lost_tokens: int = 0
    lost_cost: float = 0
    # Of those that have a price.
    priced: int = 0
    priced_as_reported: int = 0
    cost: float = 0.0
    plain_cost: float = 0.0
    # Of those that have the server's cached count.
    reported: int = 0
    reported_prompt_tokens: int = 0
    reported_cached_tokens: int = 0

    def add(self, row: Row, true_counts: Counts, rates: Rates | None) -> None:
        is_reported = true_counts is not row.counts
        self.requests += 1
        self.prompt_tokens += row.counts.prompt
        self.cached_tokens += row.counts.read
        self.lost_tokens += row.lost_tokens
        self.lost_cost += row.lost_cost
        if rates:
            self.priced += 1
            self.priced_as_reported += is_reported
            self.cost += rates.of(true_counts)
            self.plain_cost += rates.of(Counts(true_counts.prompt))
        if is_reported:
            self.reported += 1
            self.reported_prompt_tokens += true_counts.prompt
            self.reported_cached_tokens += true_counts.read

    def part(self, key: float | str | None) -> Part:
        rate = self.reported_cached_tokens / max(self.reported_prompt_tokens, 1) if self.reported else None
        figures = self.requests, self.prompt_tokens, self.cached_tokens, self.lost_tokens, self.lost_cost
        return Part(key, *figures, self.cost if self.priced else None, rate)


class _FirstTokens:
    """A first token's time also holds a wait in the queue, and the network. The median slope is free of those."""

    def __init__(self) -> None:
        self._computed = self._prompt_tokens = 0
        # The cheapest and the dearest: tokens computed, and seconds.
        self._points: list[tuple[int, float]] = []

    def add(self, counts: Counts, seconds: float | None) -> None:
        self._computed += counts.prompt - counts.read
        self._prompt_tokens += counts.prompt
        if seconds:
            insort(self._points, (counts.prompt - counts.read, seconds))
            del self._points[_SAMPLE:-_SAMPLE]

    def prefill(self) -> Prefill | None:
        # Each of the cheapest is set against each of as many of the dearest, so that one cold call among hits counts.
        pairs = product(self._points[:_SAMPLE], self._points[-_SAMPLE:])
        slopes = [
            (high[1] - low[1]) / (high[0] - low[0]) for low, high in pairs if high[0] >= 2 * low[0] + _LEAST_TOKENS
        ]
        if len(self._points) < _LEAST_TIMED or not slopes or (slope := median(slopes)) <= 0:
            return None
        return Prefill(slope, self._computed, self._prompt_tokens)
