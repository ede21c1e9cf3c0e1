"""From a history to its findings, each with its cost, its start and its models. `analyze` and the dashboard call it."""

from collections.abc import Sequence

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.fields import field_findings
from inspector.analysis.advisors.hosted import HostedAdvisor
from inspector.analysis.advisors.long_log import long_log_findings
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.advisors.server import ServerAdvisor
from inspector.analysis.advisors.usage import UsageAdvisor
from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.onset import with_onset_and_models
from inspector.analysis.plan import plan
from inspector.analysis.replayer import Change, Replayer
from inspector.analysis.savings import in_order, priced, with_shared_losses, with_totals
from inspector.diagnosis.causes.cache import TURNED_OFF, WAS_OFF
from inspector.diagnosis.ledger import PROMPT_CHANGED
from inspector.logs.request import CACHING_OFF
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.reported import ReportedOnly
from inspector.prompts.prices import Pricing, reported_counts

ADVISORS: dict[type, type[Advisor]] = {
    Deployment: ServerAdvisor,
    HostedSetup: HostedAdvisor,
    ReportedOnly: UsageAdvisor,
}


def advisor_for(replayer: Replayer) -> Advisor:
    return ADVISORS[type(replayer.setup)](replayer)


def conclude(advisor: Advisor) -> Conclusion:
    history, pricing = advisor.history, advisor.replayer.pricing
    if not history.setup.facts.unit:
        # Gemini's prompts are compared, but no rule says what their fixes would save.
        has_text = history.is_whole and all(report.prompt.num_tokens for report in history.reports)
        of_text = prompt_findings(advisor).findings if has_text else ()
        found = Conclusion(
            [*(replace(one, change=Change()) for one in of_text), *plan(advisor, [], list(advisor.findings()))]
        )
    elif history.is_whole:
        found = prompt_findings(advisor)
        found = replace(found, findings=plan(advisor, found.findings, list(advisor.findings())))
    else:
        found = long_log_findings(advisor)
    found = advisor.conclude(found)
    every = (one for finding in found.findings for one in (finding, *finding.also_mends) if one.keys)
    explained = sum(one.lost_tokens for one in every if not one.is_hidden) + sum(found.compactions.values())
    findings = _with_field_findings(with_shared_losses(found.findings), history)
    findings = [_unless_timing(one, history) if one.cause.kind == "parallel_writes" else one for one in findings]
    costs = _lost_costs(findings, history, pricing) if pricing and findings else {}
    findings = [priced(finding, costs.get(number)) for number, finding in enumerate(findings)]
    found = replace(
        found,
        findings=[with_onset_and_models(finding, history) for finding in in_order(findings)],
        unexplained_tokens=max(history.ledger[PROMPT_CHANGED] - explained, 0),
    )
    return with_totals(found, advisor.replayer) if findings else found


def _unless_timing(finding: Finding, history: History) -> Finding:
    """A stub's timing says nothing of production, so parallel calls fail a gate only by a real cache's counts."""
    lost = ((history[index], tokens) for index, tokens in finding.losses.items())
    missed = sum(n for one, n in lost if one.reported is not None and one.reported < one.cached_tokens + n / 2)
    # A stub may well say that nothing was cached.
    is_real = any(one.reported or one.request.reported_written_tokens for one in history.reports)
    if is_real and 2 * missed >= finding.lost_tokens and not finding.is_hidden:
        return finding
    return finding.as_advisory().with_note("This rests on the log's times alone: no usage shows these misses.")


def _with_field_findings(findings: list[Finding], history: History) -> list[Finding]:
    """A field that goes with the misses, or a fault in the text, explains breaks that have no other cause."""
    of_fields = _caching_off(history) or ([] if history.setup.facts.is_what_if else field_findings(history))
    is_explained = of_fields or any(finding.keys for finding in findings)
    return [*(one for one in findings if not (is_explained and one.cause.kind == "unknown")), *of_fields]


def _caching_off(history: History) -> list[Finding]:
    # By replica, whether it was off for its latest request that should have hit.
    losses, is_off = Losses(), dict[str | None, bool]()
    for report in history.reports if history.sums.disagrees else ():
        if report.cached_tokens:
            is_off[report.request.replica] = CACHING_OFF in report.request.caveats
            if is_off[report.request.replica]:
                losses.add(report.index, report.cached_tokens)
    cause = TURNED_OFF if any(is_off.values()) else WAS_OFF
    return [Finding(cause, losses, None, is_shortfall=True)] if losses else []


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
