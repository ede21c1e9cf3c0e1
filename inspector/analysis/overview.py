"""What an owner asks first: what the input cost, how it went over time, and for whom. For any kind of report."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from msgspec import Struct, field

from engine.errors import UserError
from inspector.logs.request import Request
from inspector.prices import USUAL_FACTORS, Counts, Pricing, Rates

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
        """The server's own, where the log has them."""
        request = self.request
        if request.reported_cached_tokens is None or not request.reported_prompt_tokens:
            return self.counts
        prompt, read = (
            max(request.reported_prompt_tokens, request.reported_cached_tokens),
            request.reported_cached_tokens,
        )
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


def overview(rows: Sequence[Row], pricing: Pricing | None, group_by: str | None, *, own_server: bool) -> Overview:
    times = [row.request.time for row in rows if row.request.time is not None]
    width = _bucket_seconds(min(times), max(times), min(max(len(times) // 2, 4), _MOST_BUCKETS)) if times else 0
    timed = (row for row in rows if row.request.time is not None)
    timeline = _parts(timed, lambda row: (row.request.time or 0) // width * width, pricing)
    return Overview(
        _cost(rows, pricing) if pricing else None,
        _prefill(rows) if own_server else None,
        sorted(timeline, key=lambda part: part.key or 0),
        width,
        group_by,
        _groups(rows, group_by, pricing) if group_by else [],
        own_server,
    )


def _bucket_seconds(first: float, last: float, most: int) -> int:
    days = math.ceil((last - first) / _WIDTHS[-1] / (most - 2)) * _WIDTHS[-1]
    return next((width for width in _WIDTHS if last // width - first // width < most), days)


def _groups(rows: Sequence[Row], group_by: str, pricing: Pricing | None) -> list[Part]:
    # A log's own field of that name comes first, but for the model, which is read from more places than one.
    has_field = group_by != "model" and any(row.request.group is not None for row in rows)
    key = _GROUPS.get(group_by) if not has_field else lambda row: row.request.group
    if key is None:
        raise UserError(
            f"No record has the field '{group_by}'. --group-by takes {', '.join(_GROUPS)}, or a field's path."
        )
    parts = _parts(rows, key, pricing)
    return sorted(parts, key=lambda part: (-part.lost_cost, -part.lost_tokens, part.cached_tokens - part.prompt_tokens))


def _parts(rows: Iterable[Row], key: Callable[[Row], float | str | None], pricing: Pricing | None) -> list[Part]:
    grouped: dict[float | str | None, list[Row]] = {}
    for row in rows:
        grouped.setdefault(key(row), []).append(row)
    parts = []
    for name, own in grouped.items():
        cost = _cost(own, pricing) if pricing else None
        told = [row.true_counts for row in own if row.request.reported_cached_tokens is not None]
        parts.append(
            Part(
                name,
                len(own),
                sum(row.counts.prompt for row in own),
                sum(row.counts.read for row in own),
                sum(row.lost_tokens for row in own),
                sum(row.lost_cost for row in own),
                cost.total if cost else None,
                sum(counts.read for counts in told) / max(sum(counts.prompt for counts in told), 1) if told else None,
            )
        )
    return parts


def _cost(rows: Sequence[Row], pricing: Pricing) -> Cost | None:
    total, plain, priced, told, unpriced = 0.0, 0.0, 0, 0, dict[str, None]()
    for row in rows:
        counts = row.true_counts
        if rates := pricing.rates(row.request, counts.prompt, row.factors):
            total, plain = total + rates.of(counts), plain + rates.of(Counts(counts.prompt))
            priced, told = priced + 1, told + (counts is not row.counts)
        elif counts.prompt:
            unpriced[row.request.model or "an unnamed model"] = None
    return Cost(total, plain, priced, told, list(unpriced), bool(pricing.given)) if priced else None


def _prefill(rows: Sequence[Row]) -> Prefill | None:
    """A first token's time also holds a wait in the queue, and the network. The median slope is free of those."""
    computed = [(counts := row.true_counts).prompt - counts.read for row in rows]
    times = (row.request.prefill_seconds or row.ttft or row.request.ttft for row in rows)
    points = sorted((tokens, time) for tokens, time in zip(computed, times, strict=True) if time)
    # Each of the cheapest is set against each of as many of the dearest, so that one cold call among hits counts.
    pairs = [
        (low, high) for low in points[:_SAMPLE] for high in points[-_SAMPLE:] if high[0] >= 2 * low[0] + _LEAST_TOKENS
    ]
    slopes = [(high[1] - low[1]) / (high[0] - low[0]) for low, high in pairs]
    if len(points) < _LEAST_TIMED or not slopes or (slope := median(slopes)) <= 0:
        return None
    return Prefill(slope, sum(computed), sum(row.true_counts.prompt for row in rows))
