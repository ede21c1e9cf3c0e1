"""The findings of the requests so far, made by the same code as those of `analyze`."""

from collections.abc import Sequence

from msgspec import Struct

from inspector.analysis.cache_findings import cache_findings
from inspector.analysis.capacity import capacity
from inspector.analysis.finding import NOTABLE, Finding
from inspector.analysis.fixes import FixEvaluator
from inspector.analysis.prompt_findings import prompt_findings
from inspector.analysis.replays import Replays
from inspector.analysis.reported import Comparison, compare_with_server
from inspector.analysis.reports import Reports
from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.encoder import Encoder
from inspector.simulation.deployment import Deployment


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

    @property
    def doubt(self) -> str | None:
        """Why an empty list of findings does not mean that there is nothing to fix."""
        if self.comparison and not self.comparison.agrees:
            return f"the server reports {self.comparison.reported_rate:.1%}, which our prediction does not explain"
        if self.scattered_tokens and self.scattered_tokens >= NOTABLE * self.prompt_tokens:
            return f"{self.scattered_tokens / self.prompt_tokens:.0%} of the tokens were sent before and missed"
        return None


def rank(
    reports: Sequence[MissReport], encoder: Encoder, deployment: Deployment, *, text_only: bool = False
) -> Ranking:
    """It may take seconds, and touches nothing that a session changes, so it can run on a thread."""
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
    if not text_only and any(report.cache_losses or report.preemptions for report in reports):
        replays = Replays(Reports.of(reports, deployment.pricing), evaluator.jobs, deployment)
        findings += cache_findings(replays, capacity(replays))
    findings.sort(key=lambda finding: -finding.lost_tokens)
    replayed = evaluator.replay(()) if any(finding.hit_rate_after_fix is not None for finding in findings) else None
    rate = replayed.hit_rate if replayed else None
    return Ranking(findings, len(reports), tokens, rate, scattered, compare_with_server(reports))
