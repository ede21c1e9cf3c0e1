"""Gathers the requests' causes into findings, and keeps those that a replay bears out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from inspector.analysis.finding import Finding, application_sizes, least_worth, worth_telling
from inspector.analysis.fixes import ApplicationFix, FixEvaluator
from inspector.diagnosis.cause import ALIKE, Cause, Fix, Kind
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request

# A fix has to win back this share of the loss. If it does not, the repeats were scattered.
_RECOVERED = 0.25
# Each costs a replay of the whole log.
_MOST_MEASURED = 12
# A place that varies belongs to a template if this share of the breaks are there.
_ONE_PLACE = 0.15


@dataclass(slots=True)
class _Group:
    application: int
    seen: list[tuple[MissReport, Cause, int]] = field(default_factory=list)

    def losses(self) -> dict[int, int]:
        losses: Counter[int] = Counter()
        for report, _, tokens in self.seen:
            losses[report.index] += tokens
        return dict(losses)

    def has_a_place(self) -> bool:
        """False where the break is somewhere else each time, as in a document that is being edited."""
        anchors = [cause.anchors for _, cause, _ in self.seen if cause.anchors]
        before, after = Counter(key for key, _ in anchors), Counter(key for _, key in anchors)
        least = min(max(2, _ONE_PLACE * len(anchors)), len(anchors))
        return 2 * sum(max(before[a], after[b]) >= least for a, b in anchors) >= len(anchors)

    def finding(self) -> Finding:
        """In the words of the commonest form, quoting its first instance."""
        forms: Counter[tuple[str, str]] = Counter()
        for _, cause, tokens in self.seen:
            forms[cause.title, cause.where] += tokens
        form = forms.most_common(1)[0][0]
        report, cause, _ = next(seen for seen in self.seen if (seen[1].title, seen[1].where) == form)
        if cause.kind == "unstable_order":
            # Two orders can agree for a while. The list begins where they part soonest.
            alike = (seen for seen in self.seen if seen[1].title == cause.title)
            report, cause, _ = min(alike, key=lambda seen: seen[0].diagnosis.shared_tokens)
        assert report.diagnosis.relative is not None
        sites = frozenset(seen.site(self.application) for _, seen, _ in self.seen)
        quoted = (report.diagnosis.relative.index, report.index)
        finding = Finding(cause, self.losses(), self.application, quoted, sites=sites)
        if cause.kind == "history_rewritten":
            removed = sum(report.diagnosis.removed_tokens for report, _, _ in self.seen)
            detail = f"These edits took out {removed:,} tokens, and had {finding.lost_tokens:,} computed again."
            return replace(finding, detail=detail)
        if cause.kind in ALIKE:
            return replace(
                finding, detail=f"About {finding.lost_tokens // len(finding.losses):,} stable tokens follow it."
            )
        return finding

    def fix(self, main: Cause) -> ApplicationFix:
        steps: dict[Fix, set[str]] = {}
        for _, cause, _ in self.seen:
            # Where a few were taken for the other of two alike kinds, the majority's fix serves them too.
            if step := cause.fix if cause.kind == main.kind else main.fix:
                steps.setdefault(step, set()).update(cause.notes)
        return ApplicationFix(self.application, {step: frozenset(notes) for step, notes in steps.items()})


def _groups(reports: Sequence[MissReport]) -> list[_Group]:
    """One for each application and kind. At one place, a value and a question before a document are one fault."""
    groups: dict[tuple[int, Kind], _Group] = {}
    votes: dict[tuple[int, str], Counter[Kind]] = {}
    seen = [(o, cause, tokens) for o in reports for cause, tokens in o.diagnosis.losses if tokens]
    for report, cause, tokens in seen:
        if cause.kind in ALIKE:
            votes.setdefault((report.diagnosis.application, cause.where), Counter())[cause.kind] += tokens
    for report, cause, tokens in seen:
        application = report.diagnosis.application
        kind = votes[application, cause.where].most_common(1)[0][0] if cause.kind in ALIKE else cause.kind
        groups.setdefault((application, kind), _Group(application)).seen.append((report, cause, tokens))
    return [group for group in groups.values() if group.has_a_place()]


def _is_certain(finding: Finding, application_tokens: int) -> bool:
    """These are no chance repeats, so a fix that fails does not clear them."""
    large = finding.lost_tokens >= _RECOVERED * application_tokens
    return finding.cause.kind == "whitespace" or (finding.cause.kind == "volatile_value" and large)


def prompt_findings(
    reports: Sequence[MissReport], evaluator: FixEvaluator
) -> tuple[list[Finding], float | None, dict[int, Request]]:
    """The findings; and with all their fixes made, the hit rate and the changed requests."""
    sizes = application_sizes(reports)
    log_tokens = sizes.total()
    groups = [g for g in _groups(reports) if worth_telling(g.losses(), sizes[g.application], log_tokens)]
    candidates = sorted(((group.finding(), group) for group in groups), key=lambda pair: -pair[0].lost_tokens)
    findings: list[Finding] = []
    fixes: list[tuple[Finding, ApplicationFix]] = []
    for finding, group in candidates:
        fix = group.fix(finding.cause)
        if fix.steps and len(fixes) < _MOST_MEASURED and evaluator.can_fix(fix.application):
            fixes.append((finding, fix))
        elif fix.steps and evaluator.has_text(fix.application) and not evaluator.can_fix(fix.application):
            detail = f"{finding.detail} To replay the fix, pass the --model that made this log's token ids."
            findings.append(replace(finding, detail=detail.strip()))
        else:
            findings.append(finding)

    def gains(finding: Finding, fix: ApplicationFix, rate: float | None, without: float | None) -> bool:
        least = max(_RECOVERED * finding.lost_tokens, least_worth(sizes[fix.application], log_tokens))
        return rate is None or without is None or (rate - without) * log_tokens >= least

    base = evaluator.potential(()) if fixes else None
    kept = []
    for finding, fix in fixes:
        others = [other for _, other in fixes if other is not fix and other.application == fix.application]
        alone = gains(finding, fix, evaluator.potential((fix,)), base)
        # One fault can hide the gain from fixing another, so it is also tried with the others fixed.
        if alone or (
            others and gains(finding, fix, evaluator.potential((*others, fix)), evaluator.potential(tuple(others)))
        ):
            detail = finding.detail if alone else f"{finding.detail} It pays off once the other faults are fixed."
            findings.append(replace(finding, detail=detail.strip(), hit_rate_after_fix=evaluator.rate((fix,))))
            kept.append(fix)
        elif _is_certain(finding, sizes[fix.application]):
            detail = f"{finding.detail} Our mechanical fix did not win it back, so change it by hand.".strip()
            findings.append(replace(finding, detail=detail))
    return findings, evaluator.rate(tuple(kept)) if kept else None, evaluator.apply(kept)
