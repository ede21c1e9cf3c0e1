"""The order of a log's findings, and the totals that its plan goes through."""

from collections.abc import Sequence

from msgspec.structs import replace

from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.replayer import Change, Replayer
from inspector.predict.replay import Totals


def priced(finding: Finding, lost_cost: float | None) -> Finding:
    if finding.is_shortfall and not finding.delta:
        # No replay has its misses. Its fix makes the server hit what the prediction does.
        delta = Totals(cached_tokens=finding.lost_tokens, cost=-(lost_cost or 0))
        finding = replace(finding, delta=delta, delta_alone=delta)
    elif finding.delta and not finding.lost_tokens and lost_cost is not None:
        # Writes that are never read lose no token. They cost what their fix saves.
        lost_cost = -finding.delta.cost
    return replace(finding, lost_cost=lost_cost)


def with_shared_losses(findings: Sequence[Finding]) -> list[Finding]:
    """A token that a hidden fault would have lost too counts half for that, and half for the fault that hid it."""
    losses = {finding: finding.losses for finding in findings}
    for hidden in (finding for finding in findings if finding.is_hidden):
        shares = dict(hidden.losses)
        for index, tokens in hidden.losses.items():
            shown = (one for one in findings if not one.is_hidden and index in losses[one])
            if owner := max(shown, key=lambda one: losses[one][index], default=None):
                if losses[owner] is owner.losses:
                    losses[owner] = dict(owner.losses.items())
                left = losses[owner]
                assert isinstance(left, dict)
                shares[index] = min(tokens, left[index]) // 2
                left[index] -= shares[index]
        losses[hidden] = shares
    return [replace(finding, losses=losses[finding]) for finding in findings]


def in_order(findings: Sequence[Finding]) -> list[Finding]:
    """The replayed steps keep their order. Any other finding stands after the last of them that is worth more."""

    def worth(finding: Finding) -> tuple[float, int]:
        if finding.delta:
            return finding.saved_cost or 0, finding.saved_tokens or 0
        return finding.lost_cost or 0, finding.lost_tokens

    steps, ordered = [finding for finding in findings if finding.delta and not finding.is_shortfall], list[Finding]()
    for other in sorted((finding for finding in findings if finding not in steps), key=worth, reverse=True):
        while steps and max(map(worth, steps)) >= worth(other):
            ordered.append(steps.pop(0))
        ordered.append(other)
    return ordered + steps


def with_totals(found: Conclusion, replayer: Replayer) -> Conclusion:
    """No fix changes the calls that are not replayed, but they count in every rate."""
    rest = replayer.history.unreplayed
    predicted = replayer.now + Totals(rest.prompt_tokens, rest.cached_tokens)
    # The plan starts from what the server did, which a prediction overstates by its shortfalls.
    short = Totals.sum(one.delta for one in found.findings if one.is_shortfall and one.delta)
    start = running = predicted - short if replayer.setup.facts.unit else predicted
    findings = []
    for finding in found.findings:
        after_fix = finding.delta_alone and _possible(start + finding.delta_alone)
        if finding.delta:
            before, running = running, _possible(running + finding.delta)
            finding = replace(finding, delta=running - before, after_step=running)
        findings.append(replace(finding, after_fix=after_fix))
    found = replace(found, findings=findings)
    if not found.steps:
        return found
    rewriting, after = [step for step in found.steps if step.example], running
    if 0 < len(rewriting) < len(found.steps):
        made = replayer.combined(step.change for step in found.steps)
        replayed = replayer.totals(Change(made.fixes, made.edits)) if replayer.history.is_whole else None
        deltas = [replayed - replayer.now] if replayed else [step.delta for step in rewriting if step.delta]
        after = Totals.sum([predicted, *deltas])
    return replace(
        found, before_fixes=start, after_fixes=running, after_rewriting=_possible(after) if rewriting else None
    )


def _possible(totals: Totals) -> Totals:
    """A saving that is scaled from a sample may overshoot."""
    cached = max(min(totals.cached_tokens, totals.prompt_tokens), 0)
    return replace(totals, cached_tokens=cached, cost=max(totals.cost, 0))
