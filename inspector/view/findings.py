"""The findings of the requests so far. They come from the same `conclude` as those of `analyze`."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from inspector.analysis.budget import Budget
from inspector.analysis.conclude import advisor_for, conclude
from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Replayer
from inspector.analysis.sums import Sums, sums_by
from inspector.config.choice import pricing_for
from inspector.config.settings import Settings
from inspector.diagnosis.cause import Kind
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.logs.request import Request
from inspector.predict.protocol import CacheSetup
from inspector.prompts.encoder import Encoder
from inspector.runtime.background import giving_way

# What a finding is about. Each ranking makes new findings, and this matches them to the earlier ones.
Subject = tuple[str, int | None]


def subject(finding: Finding) -> Subject:
    return finding.cause.title, finding.application


class Ranking(Struct, frozen=True):
    conclusion: Conclusion = field(default_factory=Conclusion)
    sums: Sums = field(default_factory=Sums)
    # Every other cause that a row shows. Each cost too little for a fix to be advised.
    minor: Sequence[Finding] = ()
    # Of the requests that it is about. None before there are any.
    replayer: Replayer | None = None

    @property
    def findings(self) -> Sequence[Finding]:
        return self.conclusion.findings

    @property
    def all(self) -> list[Finding]:
        return [*self.findings, *self.minor]

    @property
    def scattered_tokens(self) -> int:
        """Repeats that are too few, or that no fix wins back, to be listed."""
        return max(self.conclusion.unexplained_tokens - sum(one.lost_tokens for one in self.minor if one.keys), 0)

    def within(self, requests: Collection[int]) -> "Ranking":
        """With the losses of these requests alone. A fix's figures stay those of all traffic."""

        def narrowed(findings: Sequence[Finding]) -> list[Finding]:
            parts = (
                replace(
                    finding,
                    losses={at: tokens for at, tokens in finding.losses.items() if at in requests},
                    onset=finding.onset if finding.onset and finding.onset.request.index in requests else None,
                )
                for finding in findings
            )
            return sorted((part for part in parts if part.losses), key=lambda part: -part.lost_tokens)

        sums = sums_by(self.replayer.history.reports if self.replayer else (), lambda report: report.index in requests)
        return Ranking(Conclusion(narrowed(self.findings)), sums.get(True, Sums()), narrowed(self.minor), self.replayer)


def rank(
    reports: Sequence[MissReport],
    setup: CacheSetup,
    encoder: Encoder,
    settings: Settings,
    confirmed: Confirmed,
    unreplayed: Iterable[Request] = (),
) -> Ranking:
    """It may take seconds, and touches nothing that events change, so it can run on a thread.

    `confirmed` has the causes that the rows show now, which later prompts may have confirmed.
    """
    # A server that was restarted with other settings is judged by what it has done since.
    now = {report.request.replica: report.request.server for report in reports if report.request.server}
    reports = [report for report in reports if report.request.server in (None, now.get(report.request.replica))]
    # Events from a socket or a file may claim a request that this cache could not have taken.
    size, has_tokens = setup.facts.block_size, setup.facts.unit is not None
    reports = [
        report
        for report in reports
        if not has_tokens
        or (report.prompt_tokens and not setup.refusal(report.prompt_tokens) and report.prompt.ids_in(size))
    ]
    if not reports:
        return Ranking()
    history = History.of(
        giving_way(reports), setup, pricing_for(settings, setup, [report.request for report in reports])
    )
    history.add_unreplayed(unreplayed)
    found = conclude(advisor_for(replayer := Replayer(history, encoder, Budget())))
    return Ranking(found, history.sums, _minor(reports, found.findings, {**confirmed, **found.confirmed}), replayer)


def _minor(reports: Sequence[MissReport], findings: Sequence[Finding], confirmed: Confirmed) -> list[Finding]:
    found, losses = dict[Kind, Finding](), dict[Kind, Losses]()
    for report in reports:
        for cause, tokens in report.losses(confirmed) if report.cache_losses or report.diagnosis.losses else ():
            if not any(one.cause.kind == cause.kind and report.index in one.losses for one in findings):
                is_of_cache = any(cause is other for other, _ in report.cache_losses)
                keys = frozenset(() if is_of_cache else [cause.finding_key(report.diagnosis.application)])
                losses.setdefault(cause.kind, Losses()).add(report.index, tokens)
                found.setdefault(cause.kind, Finding(replace(cause, evidence=()), losses[cause.kind], None, keys=keys))
    return sorted(found.values(), key=lambda finding: -finding.lost_tokens)
