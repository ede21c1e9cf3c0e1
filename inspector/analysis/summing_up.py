"""The last step of every analysis: its overview, and for each finding its cost, its start and its models."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from inspector.analysis.finding import Finding
from inspector.analysis.onset import onset
from inspector.analysis.overview import Row, overview
from inspector.analysis.result import Analysis
from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Request
from inspector.prices import USUAL_FACTORS, Counts, Pricing

# A model with less of a finding's loss is not named for it.
_WORTH_NAMING = 0.05


def summed_up(analysis: Analysis, group_by: str | None) -> Analysis:
    pricing, hosted, log = analysis.deployment.pricing, analysis.hosted, analysis.log
    rows = {}
    for report in (analysis.reports[request.index] for request in log.requests if request.index in analysis.reports):
        factors = hosted.calls[report.index].rules.factors if hosted else USUAL_FACTORS
        ttft = report.ttft_ms and report.ttft_ms / 1000
        rows[report.index] = Row(report.prompt.request, report.counts, report.diagnosis.application, factors, ttft=ttft)
    findings = []
    for finding in analysis.findings:
        costs = {index: _lost_cost(rows[index], tokens, pricing) for index, tokens in finding.losses.items()}
        for index, tokens in finding.losses.items():
            row = rows[index]
            rows[index] = replace(
                row, lost_tokens=row.lost_tokens + tokens, lost_cost=row.lost_cost + (costs[index] or 0)
            )
        known = [cost for cost in costs.values() if cost is not None]
        finding = replace(finding, lost_cost=sum(known)) if known else replace(finding, saved_cost=None)
        findings.append(_placed(finding, list(rows.values())))
    if any(finding.lost_cost is not None for finding in findings):
        findings.sort(key=lambda one: -((one.lost_cost or 0) if one.saved_cost is None else one.saved_cost))
    every = [*rows.values(), *(Row(request, Counts(0)) for request in log.promptless)]
    return replace(analysis, findings=findings, overview=overview(every, pricing, group_by, own_server=not hosted))


def usage_summed_up(analysis: UsageAnalysis, pricing: Pricing | None, group_by: str | None) -> UsageAnalysis:
    if analysis.reported.hit_rate is None:
        return analysis
    lost = {drop.request.index: drop.lost_tokens for drop in analysis.drops}
    rows = [Row(call, _reported(call), lost_tokens=lost.get(call.index, 0)) for call in analysis.calls]
    return replace(analysis, overview=overview(rows, pricing, group_by, own_server=False))


def _reported(call: Request) -> Counts:
    return Row(call, Counts(0)).true_counts


def _lost_cost(row: Row, tokens: int, pricing: Pricing | None) -> float | None:
    """At what this call paid for a token that it did not read, less a read's price."""
    counts = row.counts
    if not (pricing and (rates := pricing.rates(row.request, counts.prompt, row.factors))):
        return None
    unread = replace(counts, prompt=counts.prompt - counts.read, read=0)
    return (rates.of(unread) - rates.of(Counts(unread.prompt, unread.prompt))) * min(tokens / max(unread.prompt, 1), 1)


def _placed(finding: Finding, rows: Sequence[Row]) -> Finding:
    met = [row for row in rows if row.request.index in finding.losses]
    by_model = Counter[str]()
    for row in met:
        by_model[row.request.model or ""] += finding.losses[row.request.index]
    models = tuple(
        model for model, tokens in by_model.most_common() if model and tokens >= _WORTH_NAMING * by_model.total()
    )
    has_others = bool({row.request.model or "" for row in rows} - set(models))
    # A fault can make its requests look like another application, so it is looked for in all of its models'.
    like = [row.request for row in rows if (row.request.model or "") in by_model]
    if not like:
        return finding
    # Its end is its onset, seen backwards. One more loss after that, and it is not over.
    last, after = astuple(onset(like[::-1], finding.losses))
    until = last if after and last is met[-1].request else None
    return replace(finding, onset=onset(like, finding.losses), until=until, models=models if has_others else ())
