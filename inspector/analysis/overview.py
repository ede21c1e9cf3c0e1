"""What an owner asks first: what the input cost, how it went over time, and for whom."""

import math
from array import array
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, filterfalse, product
from statistics import median

from msgspec import Struct

from engine.errors import UserError
from inspector.analysis.finding import Conclusion
from inspector.analysis.history import History
from inspector.analysis.sums import Sums
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.formats.plain import EMPTY
from inspector.logs.log import Log
from inspector.logs.request import Request
from inspector.prompts.prices import Counts, reported_counts
from inspector.runtime.progress import Meter, Progress

# The widths of a timeline's buckets, in seconds. The smallest is taken that gives no more than fit a narrow terminal.
_WIDTHS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400)
_MOST_BUCKETS = 64
_DAY = 86_400
# With fewer timed requests, no line through them means much.
_LEAST_TIMED = 6
# The slope is taken from this many requests at each end, between those that differ by at least this many tokens.
_SAMPLE, _LEAST_TOKENS = 100, 64


class Grouping(Struct, frozen=True):
    key: Callable[[MissReport], str | None]
    # Whether its keys may name a person, or be prompt text.
    is_private: bool = True


_BY_APPLICATION = Grouping(lambda report: f"application {report.application}" if report.application else None, False)
GROUPINGS = {
    "model": Grouping(lambda report: report.request.adapter or report.request.model, is_private=False),
    "session": Grouping(lambda report: report.request.session or report.request.thread),
    "project": Grouping(lambda report: report.request.project),
    "tenant": Grouping(lambda report: report.request.salt or report.request.user),
    "release": Grouping(lambda report: report.request.release, is_private=False),
    "replica": Grouping(lambda report: report.request.replica),
    "app": _BY_APPLICATION,
    "application": _BY_APPLICATION,
}


class Groups(Struct, frozen=True):
    by: str
    is_private: bool
    # Otherwise, those that lose most come first.
    is_dearest_first: bool
    sums: dict[str | None, Sums]


class Overview(Struct, frozen=True):
    # Also of the requests that are not replayed.
    whole: Sums
    # Of the calls whose server gave only the prompt's length.
    lengths_only: Sums
    # How many calls are in no rate, as they are not replayed and have no cached count.
    uncounted: int
    unpriced_models: list[str]
    # For a server of one's own, by a line through its logged times.
    prefill_seconds_per_token: float | None
    # By its start, each bucket of time that has requests.
    timeline: dict[float, Sums]
    bucket_seconds: int
    # By `--group-by`, or else for `agent:` by project and by session.
    groups: list[Groups]
    # By session, the project that it began in.
    projects: dict[str | None, str]
    # By salt, most tokens first. Empty for a log without salts.
    tenants: dict[str | None, Sums]
    # From the first request to the last.
    seconds: float

    def per_month(self, amount: float) -> float | None:
        """None for a log of less than a day, which lacks the quiet hours or the busy ones."""
        return amount * 30 * _DAY / self.seconds if self.seconds >= _DAY else None

    def prefill_seconds(self, tokens: int | None) -> float | None:
        return self.prefill_seconds_per_token and tokens and self.prefill_seconds_per_token * tokens


def overview(
    history: History,
    unreplayed: Iterable[Request],
    log: Log,
    found: Conclusion,
    group_by: str | None,
    progress: Progress,
) -> Overview:
    kinds = (log.representatives, log.promptless_representatives)
    times = array("d", filterfalse(math.isnan, chain(*(profile.times for profile in kinds))))
    width = _bucket_seconds(min(times), max(times), min(max(len(times) // 2, 4), _MOST_BUCKETS)) if times else 0
    groupings = {by: GROUPINGS[by] for by in ("project", "session")} if log.is_of_agents else {}
    facts = history.setup.facts
    if not facts.is_what_if and len({request.replica for request in chain(*kinds)} - {None}) > 1:
        group_by = group_by or "replica"
    if group_by:
        groupings = {group_by: _grouping(chain(*kinds), group_by)}
    if group_by == "replica" and facts.replicas > 1:
        groupings[group_by] = Grouping(
            lambda report: facts.replica_name(report.replica) if report.application else report.request.replica
        )
    has_salts, is_own_server = any(request.salt for request in log.representatives), facts.is_own_server
    whole, lengths_only, first_tokens, unpriced = Sums(), Sums(), _FirstTokens(), dict[str, None]()
    buckets = defaultdict[float, Sums](Sums)
    groups = {by: defaultdict[str | None, Sums](Sums) for by in groupings}
    tenants, projects = defaultdict[str | None, Sums](Sums), dict[str | None, str]()
    pricing, losses = history.pricing, [finding.losses for finding in found.findings]
    # The breaks that are in no finding count too.
    drops = (drop for drop in found.drops or () if not any(drop.request.index in by_index for by_index in losses))
    losses.append({drop.request.index: drop.lost_tokens for drop in drops})
    uncounted = 0
    replayed = Meter(progress, "Summing up").over(history.reports, len(history))
    for report in chain(replayed, map(MissReport.unreplayed, unreplayed)):
        request, counts, parts = report.prompt.request, report.counts, [whole]
        billed = (reported := reported_counts(request, counts)) or counts
        bill = pricing.billed(request, billed) if pricing else None
        if pricing and billed.prompt and not bill:
            unpriced[request.model or "an unnamed model"] = None
        if request.reported_prompt_tokens and not reported:
            lengths_only.add(Counts(request.reported_prompt_tokens))
        uncounted += not (counts.prompt or request.is_partial or EMPTY in request.caveats)
        if request.time is not None:
            parts.append(buckets[request.time // width * width])
        for by, grouping in groupings.items():
            parts.append(groups[by][grouping.key(report)])
        if request.project and request.session:
            projects.setdefault(request.session, request.project)
        if has_salts and report.prompt.num_tokens:
            parts.append(tenants[request.salt])
        lost = [tokens for by_index in losses if (tokens := by_index.get(request.index))]
        for sums in parts:
            sums.add(counts, reported, bill)
            if lost:
                sums.lost_tokens += sum(lost)
                sums.lost_cost += sum(pricing.lost_cost(request, billed, n) or 0 for n in lost) if pricing else 0
        if is_own_server:
            first_tokens.add(billed, request.prefill_seconds or (report.ttft_ms or 0) / 1000 or request.ttft)
    has_tokens = whole.prompt_tokens > 0
    return Overview(
        whole,
        lengths_only,
        uncounted,
        list(unpriced),
        first_tokens.slope(),
        dict(sorted(buckets.items())) if has_tokens else {},
        width,
        [_sorted(by, groupings[by], sums, log) for by, sums in groups.items() if has_tokens],
        projects,
        dict(sorted(tenants.items(), key=lambda tenant: -tenant[1].prompt_tokens)),
        max(times) - min(times) if times else 0,
    )


def _sorted(by: str, grouping: Grouping, groups: dict[str | None, Sums], log: Log) -> Groups:
    is_dearest_first = log.is_of_agents or by == "project"

    def rank(key: str | None) -> tuple[float, ...]:
        sums = groups[key]
        return sums.cost if is_dearest_first else 0, sums.lost_cost, sums.lost_tokens, sums.uncached_tokens

    in_order = {key: groups[key] for key in sorted(groups, key=rank, reverse=True)}
    return Groups(by, grouping.is_private, is_dearest_first, in_order)


def _bucket_seconds(first: float, last: float, most: int) -> int:
    days = math.ceil((last - first) / _WIDTHS[-1] / (most - 2)) * _WIDTHS[-1]
    return next((width for width in _WIDTHS if last // width - first // width < most), days)


def _grouping(requests: Iterable[Request], group_by: str) -> Grouping:
    # A log's own field of that name comes first, but for the model, which is read from more places than one.
    if group_by != "model" and any(request.group is not None for request in requests):
        return Grouping(lambda report: report.request.group, is_private=group_by != "release")
    if group_by not in GROUPINGS:
        raise UserError(
            f"No record has the field '{group_by}'. --group-by takes {', '.join(GROUPINGS)}, or a field's path."
        )
    return GROUPINGS[group_by]


class _FirstTokens:
    """A first token's time also holds a wait in the queue, and the network. The median slope is free of those."""

    def __init__(self) -> None:
        # The cheapest and the dearest: tokens computed, and seconds.
        self._points: list[tuple[int, float]] = []

    def add(self, counts: Counts, seconds: float | None) -> None:
        if seconds:
            insort(self._points, (counts.prompt - counts.read, seconds))
            del self._points[_SAMPLE:-_SAMPLE]

    def slope(self) -> float | None:
        # Each of the cheapest is set against each of as many of the dearest, so that one cold call among hits counts.
        pairs = product(self._points[:_SAMPLE], self._points[-_SAMPLE:])
        slopes = [
            (high[1] - low[1]) / (high[0] - low[0]) for low, high in pairs if high[0] >= 2 * low[0] + _LEAST_TOKENS
        ]
        return slope if len(self._points) >= _LEAST_TIMED and slopes and (slope := median(slopes)) > 0 else None
