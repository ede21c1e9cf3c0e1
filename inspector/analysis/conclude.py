"""From a history to its findings, each with its cost, its start and its models. `analyze` and the dashboard call it."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import compress, count

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.excerpts import from_excerpts
from inspector.analysis.advisors.fields import field_findings
from inspector.analysis.advisors.hosted import HostedAdvisor
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.advisors.server import ServerAdvisor
from inspector.analysis.advisors.usage import UsageAdvisor
from inspector.analysis.finding import Conclusion, Finding, Onset
from inspector.analysis.history import History
from inspector.analysis.replayer import Replayer
from inspector.diagnosis.ledger import PROMPT_CHANGED
from inspector.logs.request import Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.replay import Totals
from inspector.predict.reported import ReportedOnly
from inspector.prompts.prices import Pricing, reported_counts

ADVISORS: dict[type, type[Advisor]] = {
    Deployment: ServerAdvisor,
    HostedSetup: HostedAdvisor,
    ReportedOnly: UsageAdvisor,
}
# A model with less of a finding's loss is not named for it.
_WORTH_NAMING = 0.05
# Two rates have to explain the losses this much better than one does, as a natural logarithm. That is 150 to 1.
_EVIDENCE = 5


def advisor_for(replayer: Replayer) -> Advisor:
    return ADVISORS[type(replayer.setup)](replayer)


def conclude(advisor: Advisor) -> Conclusion:
    history, pricing = advisor.history, advisor.replayer.pricing
    found = advisor.conclude(prompt_findings(advisor) if history.is_whole else from_excerpts(advisor))
    found = replace(found, findings=[*found.findings, *field_findings(history)])
    costs = _lost_costs(found.findings, history, pricing) if pricing and found.findings else {}
    findings = [
        replace(finding, lost_cost=costs[number]) if number in costs else replace(finding, saved_cost=None)
        for number, finding in enumerate(found.findings)
    ]
    findings.sort(key=lambda finding: -finding.lost_tokens)
    findings.sort(key=lambda finding: -((finding.lost_cost or 0) if finding.saved_cost is None else finding.saved_cost))
    explained = sum(finding.lost_tokens for finding in findings if finding.keys) + sum(found.compactions.values())

    def of_whole_log(replayed: Totals | None) -> Totals | None:
        """No fix changes the calls that are not replayed, but they count in every rate."""
        rest = history.unreplayed
        return replayed and Totals.sum([replayed, Totals(rest.prompt_tokens, rest.cached_tokens)])

    findings = [replace(finding, after_fix=of_whole_log(finding.after_fix)) for finding in findings]
    return replace(
        found,
        findings=[_with_onset_and_models(finding, history) for finding in findings],
        before_fixes=of_whole_log(found.before_fixes),
        after_fixes=of_whole_log(found.after_fixes),
        unexplained_tokens=max(history.ledger[PROMPT_CHANGED] - explained, 0),
    )


def _lost_costs(findings: Sequence[Finding], history: History, pricing: Pricing) -> dict[int, float]:
    """By position. A finding whose requests have no price is left out."""
    costs: dict[int, float] = {}
    for report in history.reports:
        billed = reported_counts(report.request, report.counts) or report.counts
        for number, finding in enumerate(findings):
            tokens = finding.losses.get(report.index)
            if tokens is not None and (cost := pricing.lost_cost(report.request, billed, tokens)) is not None:
                costs[number] = costs.get(number, 0) + cost
    return costs


def _with_onset_and_models(finding: Finding, history: History) -> Finding:
    names, is_lost, by_model = list(history.model_names), bytearray(len(history)), Counter[int]()
    for index, tokens in finding.losses.items():
        if (at := history.arrival_of(index)) is not None:
            is_lost[at] = 1
            by_model[history.models[at]] += tokens
    if not by_model:
        return finding
    named = (model for model, tokens in by_model.most_common() if tokens >= _WORTH_NAMING * by_model.total())
    models = tuple(filter(None, map(names.__getitem__, named)))
    # A fault can make its requests look like another application, so all requests to its models count.
    arrivals = array("q", compress(count(), map(by_model.__contains__, history.models)))
    lost = bytes(map(is_lost.__getitem__, arrivals))

    def request(at: int) -> Request:
        return history.reports[arrivals[at]].prompt.request

    # Find where the fault stops by running `onset` on the reversed list. One more loss after that, and it is not over.
    (first, began), (from_end, ended) = onset(lost), onset(lost[::-1])
    until = request(-1 - from_end) if ended and len(lost) - 1 - from_end == lost.rindex(1) else None
    since = Onset(request(first), request(first - 1) if began else None)
    return replace(finding, onset=since, until=until, models=models if len(names) > len(models) else ())


def onset(lost: Sequence[int]) -> tuple[int, bool]:
    """Where in `lost` it begins, and whether a time without it came before. Stray losses then do not count.

    `lost` has 1 or 0 for each request that the fault could have met, in order of time.
    """
    total, length, best = sum(lost), len(lost), (0.0, 0)
    for seen, at in enumerate(compress(range(length), lost)):
        if at and seen / at < (total - seen) / (length - at) / 4:
            best = max(best, (_fit(seen, at) + _fit(total - seen, length - at) - _fit(total, length), at))
    gain, at = best
    return (at, True) if gain > _EVIDENCE else (lost.index(1), False)


def _fit(losses: int, requests: int) -> float:
    """The log-likelihood of this many losses, at their own rate."""
    return sum(count * math.log(count / requests) for count in (losses, requests - losses) if count)
