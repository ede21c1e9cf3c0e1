"""The last step of every analysis: its overview, and for each finding its cost, its start and its models."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import compress, count

from msgspec.structs import replace

from inspector.analysis.finding import Finding, Onset
from inspector.analysis.onset import onset
from inspector.analysis.overview import Row, overview
from inspector.analysis.result import Analysis
from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Request
from inspector.prompts.prices import USUAL_FACTORS, Counts, Pricing
from inspector.runtime.progress import Meter, Progress, quiet

# A model with less of a finding's loss is not named for it.
_WORTH_NAMING = 0.05


def summed_up(analysis: Analysis, group_by: str | None, progress: Progress = quiet) -> Analysis:
    pricing, hosted, log = analysis.deployment.pricing, analysis.hosted, analysis.log
    losses, costs = [finding.losses for finding in analysis.findings], dict[int, float]()

    def rows() -> Iterator[Row]:
        for report in Meter(progress, "Summing up").over(analysis.reports.arrived, len(analysis.reports)):
            request, ttft = report.prompt.request, report.ttft_ms and report.ttft_ms / 1000
            factors = hosted.calls[request.index].rules.factors if hosted else USUAL_FACTORS
            row = Row(request, report.counts, report.diagnosis.application, factors, 0, 0.0, ttft)
            for number, lost in enumerate(losses):
                if (tokens := lost.get(request.index)) is not None:
                    if (cost := _lost_cost(row, tokens, pricing)) is not None:
                        costs[number] = costs.get(number, 0) + cost
                    row = replace(row, lost_tokens=row.lost_tokens + tokens, lost_cost=row.lost_cost + (cost or 0))
            yield row
        yield from (Row(request, Counts(0)) for request in log.promptless)

    made = overview(rows(), log, pricing, group_by, own_server=not hosted)
    findings = [
        _with_time_and_models(
            replace(one, lost_cost=costs[number]) if number in costs else replace(one, saved_cost=None), analysis
        )
        for number, one in enumerate(analysis.findings)
    ]
    if costs:
        findings.sort(key=lambda one: -((one.lost_cost or 0) if one.saved_cost is None else one.saved_cost))
    return replace(analysis, findings=findings, overview=made)


def usage_summed_up(analysis: UsageAnalysis, pricing: Pricing | None, group_by: str | None) -> UsageAnalysis:
    if analysis.reported.hit_rate is None:
        return analysis
    lost = {drop.request.index: drop.lost_tokens for drop in analysis.drops}
    rows = [Row(call, _reported(call), lost_tokens=lost.get(call.index, 0)) for call in analysis.calls]
    return replace(analysis, overview=overview(rows, analysis.log, pricing, group_by, own_server=False))


def _reported(call: Request) -> Counts:
    return Row(call, Counts(0)).true_counts


def _lost_cost(row: Row, tokens: int, pricing: Pricing | None) -> float | None:
    """At what this call paid for a token that it did not read, less a read's price."""
    counts = row.counts
    if not (pricing and (rates := pricing.rates(row.request, counts.prompt, row.factors))):
        return None
    unread = replace(counts, prompt=counts.prompt - counts.read, read=0)
    return (rates.of(unread) - rates.of(Counts(unread.prompt, unread.prompt))) * min(tokens / max(unread.prompt, 1), 1)


def _with_time_and_models(finding: Finding, analysis: Analysis) -> Finding:
    """With when it began, when it ended, and the models that it concerns."""
    tally, names = analysis.tally, list(analysis.tally.model_names)
    is_lost, by_model = bytearray(len(tally.indexes)), Counter[int]()
    for index, tokens in finding.losses.items():
        if (at := tally.arrival_of(index)) is not None:
            is_lost[at] = 1
            by_model[tally.models[at]] += tokens
    if not by_model:
        return finding
    named = (model for model, tokens in by_model.most_common() if tokens >= _WORTH_NAMING * by_model.total())
    models = tuple(filter(None, map(names.__getitem__, named)))
    # A fault can make its requests look like another application, so all requests to its models count.
    like = array("q", compress(count(), map(by_model.__contains__, tally.models)))
    lost = bytes(map(is_lost.__getitem__, like))

    def request(at: int) -> Request:
        return analysis.reports.arrived[like[at]].prompt.request

    # Its end is its onset, seen backwards. One more loss after that, and it is not over.
    (first, began), (from_end, ended) = onset(lost), onset(lost[::-1])
    until = request(-1 - from_end) if ended and len(lost) - 1 - from_end == lost.rindex(1) else None
    since = Onset(request(first), request(first - 1) if began else None)
    return replace(finding, onset=since, until=until, models=models if len(names) > len(models) else ())
