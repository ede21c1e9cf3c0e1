"""The findings of the requests so far, made by the same code as those of `analyze`."""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.cache_findings import cache_findings
from inspector.analysis.capacity import capacity
from inspector.analysis.finding import NOTABLE, Finding, Onset, confirmed_by
from inspector.analysis.fixes import FixEvaluator
from inspector.analysis.losses import Losses
from inspector.analysis.onset import onset
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.replays import Replays
from inspector.analysis.reported import Comparison, compare_with_server
from inspector.analysis.reports import Reports
from inspector.diagnosis.cause import Kind
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.predict.blocks.deployment import Deployment
from inspector.prompts.encoder import Encoder

# What a finding is about. Each ranking makes new findings, and this matches them to the earlier ones.
Subject = tuple[str, int | None]


def subject(finding: Finding) -> Subject:
    return finding.cause.title, finding.application


class Ranking(Struct, frozen=True):
    # Largest loss first.
    findings: Sequence[Finding] = ()
    prompts: int = 0
    prompt_tokens: int = 0
    # What a replay of these requests hits, to set each fix against.
    replayed_rate: float | None = None
    # Repeats that are too few, or that no fix wins back, to be a finding.
    scattered_tokens: int = 0
    comparison: Comparison | None = None
    # Every other cause that a row shows. Each cost too little for a fix to be advised.
    minor: Sequence[Finding] = ()
    # The requests that were replayed, and the cache that they were replayed on.
    reports: Sequence[MissReport] = ()
    deployment: Deployment | None = None

    @property
    def all(self) -> list[Finding]:
        return [*self.findings, *self.minor]

    def within(self, requests: Collection[int]) -> "Ranking":
        """With the losses of these requests alone. A fix's figures stay those of all traffic."""

        def own(findings: Sequence[Finding]) -> list[Finding]:
            parts = (
                replace(
                    one,
                    losses={at: tokens for at, tokens in one.losses.items() if at in requests},
                    onset=one.onset if one.onset and one.onset.request.index in requests else None,
                )
                for one in findings
            )
            return sorted((part for part in parts if part.losses), key=lambda part: -part.lost_tokens)

        sizes = [report.prompt_tokens for report in self.reports if report.index in requests]
        figures = {"prompts": len(sizes), "prompt_tokens": sum(sizes), "scattered_tokens": 0, "comparison": None}
        return replace(self, findings=own(self.findings), minor=own(self.minor), **figures)

    @property
    def doubt(self) -> str | None:
        """Why an empty list of findings does not mean that there is nothing to fix."""
        if self.comparison and not self.comparison.agrees:
            return f"the server reports {self.comparison.reported_rate:.1%}, which our prediction does not explain"
        if self.scattered_tokens and self.scattered_tokens >= NOTABLE * self.prompt_tokens:
            return f"{self.scattered_tokens / self.prompt_tokens:.0%} of the tokens were sent before and missed"
        return None


def rank(
    reports: Sequence[MissReport], encoder: Encoder, deployment: Deployment, shown: Confirmed | None = None
) -> Ranking:
    """It may take seconds, and touches nothing that a session changes, so it can run on a thread.

    `shown` are the causes that the rows show now, which later prompts may have confirmed.
    """
    spec = deployment.cache
    # Events from a socket or a file may claim a request that this cache could not have taken.
    reports = [
        report
        for report in reports
        if 0 < spec.fitting(report.prompt_tokens) == report.prompt_tokens and report.prompt.ids_in(spec.block_size)
    ]
    tokens = sum(report.prompt_tokens for report in reports)
    evaluator = FixEvaluator(reports, encoder, deployment)
    of_prompts = prompt_findings(reports, evaluator)
    findings = of_prompts.findings
    explained = sum(finding.lost_tokens for finding in findings) + sum(of_prompts.compactions.values())
    scattered = sum(report.diagnosis.changed_tokens for report in reports) - explained
    if any(report.cache_losses or report.preemptions for report in reports):
        replays = Replays(Reports.of(reports, deployment.pricing), evaluator.keyed_requests, deployment)
        findings += cache_findings(replays, capacity(replays))
    findings.sort(key=lambda finding: -finding.lost_tokens)
    replayed = evaluator.replay(()) if any(finding.hit_rate_after_fix is not None for finding in findings) else None
    rate = replayed.hit_rate if replayed else None
    minor = _minor(reports, findings, shown or {})
    scattered -= sum(one.lost_tokens for one in minor if one.keys)
    findings = [_with_onset(finding, reports) for finding in findings]
    return Ranking(
        findings, len(reports), tokens, rate, scattered, compare_with_server(reports), minor, reports, deployment
    )


def _minor(reports: Sequence[MissReport], findings: Sequence[Finding], shown: Confirmed) -> list[Finding]:
    confirmed, found = {**shown, **confirmed_by(findings)}, dict[Kind, Finding]()
    for report in reports:
        for cause, tokens in report.losses(confirmed) if report.cache_losses or report.diagnosis.losses else ():
            if not any(one.cause.kind == cause.kind and report.index in one.losses for one in findings):
                is_of_text = all(cause is not own for own, _ in report.cache_losses)
                keys = frozenset([cause.finding_key(report.diagnosis.application)] * is_of_text)
                known = found.setdefault(cause.kind, Finding(replace(cause, evidence=()), Losses(), None, keys=keys))
                assert isinstance(known.losses, Losses)
                known.losses.add(report.index, tokens)
    return sorted(found.values(), key=lambda one: -one.lost_tokens)


def _with_onset(finding: Finding, reports: Sequence[MissReport]) -> Finding:
    if not any(lost := [report.index in finding.losses for report in reports]):
        return finding
    at, began = onset(lost)
    return replace(finding, onset=Onset(reports[at].prompt.request, reports[at - 1].prompt.request if began else None))
