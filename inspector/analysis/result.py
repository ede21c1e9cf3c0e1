"""What an analysis found."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct, field

from engine import events as ev
from engine.cache.spec import CacheSpec
from inspector.analysis.cache_findings import RouterResult
from inspector.analysis.capacity import Capacity
from inspector.analysis.finding import Finding, confirmed_by
from inspector.analysis.first_token import is_hit
from inspector.analysis.overview import Overview
from inspector.analysis.prompt_findings import PromptFindings
from inspector.analysis.reported import Comparison
from inspector.analysis.reports import Reports
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.analysis.tally import Tally, Tenant
from inspector.diagnosis.miss_report import Confirmed, Ledger, MissReport
from inspector.logs.log import Log
from inspector.logs.request import Skipped
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.hosted.cache import Served
from inspector.predict.hosted.call import HostedCall
from inspector.prompts.encoder import Encoder


class Hosted(Struct, frozen=True):
    """What only a replay on hosted caches has. Both mappings are by index."""

    calls: dict[int, HostedCall]
    served: dict[int, Served]
    encoder: Encoder
    # Advice, where writes cost more than they save.
    on_writes: str | None = None


class Analysis(Struct, frozen=True, dict=True):
    model: str
    # None when the log came as token ids.
    tokenizer: str | None
    deployment: Deployment
    log: Log
    reports: Reports
    evictions: int
    shared_prefixes: list[SharedPrefix]
    capacity: Capacity
    routers: list[RouterResult]
    # Largest loss first, in money where prices are known.
    findings: list[Finding]
    prompts: PromptFindings
    # Pairs of requests: one that hit, and the one of another user whose text it hit.
    exposures: list[tuple[int, int]]
    skipped: list[Skipped]
    estimated: bool
    warnings: list[str] = field(default_factory=list)
    # The requests whose prompt the log lacks, whole or in part.
    num_partial: int = 0
    # The hit rate with steps of half the length, and of twice the length.
    step_range: tuple[float, float] | None = None
    # The tokens that would also hit if all its model names and adapters were one model.
    lost_between_models: int = 0
    # The engine that ran the log, if one did, and why it ended before the log did.
    engine: ev.Ready | None = None
    failure: str | None = None
    hosted: Hosted | None = None
    overview: Overview = Overview()

    @property
    def cache(self) -> CacheSpec:
        return self.deployment.cache

    @property
    def num_requests(self) -> int:
        return len(self.reports) + len(self.log.promptless)

    @property
    def num_skipped(self) -> int:
        return len(self.skipped) + self.log.unlisted

    @cached_property
    def confirmed(self) -> Confirmed:
        return confirmed_by(self.findings)

    @property
    def tally(self) -> Tally:
        return self.reports.tally

    @property
    def prompt_tokens(self) -> int:
        return self.tally.totals.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self.tally.totals.cached_tokens

    @property
    def preemptions(self) -> int:
        return self.tally.totals.preemptions

    @property
    def recomputed_tokens(self) -> int:
        return self.tally.totals.recomputed_tokens

    @property
    def hit_rate(self) -> float:
        return self.tally.totals.hit_rate

    @property
    def ledger(self) -> Ledger:
        return self.tally.ledger

    @property
    def leading_misses(self) -> Sequence[MissReport]:
        return self.reports.leading_misses

    @cached_property
    def avoidable_leading_misses(self) -> int:
        return sum(miss.cause(self.confirmed) is not None for miss in self.leading_misses)

    @property
    def early_breaks(self) -> list[int]:
        """Their indexes."""
        return sorted(self.tally.early_breaks)

    def tenants(self) -> list[Tenant]:
        """Most tokens first. Empty for a log without salts."""
        tenants = self.tally.tenants
        return sorted(tenants.values(), key=lambda tenant: -tenant.prompt_tokens) if any(tenants) else []

    @cached_property
    def comparison(self) -> Comparison | None:
        return self.tally.comparer.result()

    @cached_property
    def unexplained_tokens(self) -> int:
        """Text that was sent before and missed, and is part of no finding and no compaction."""
        told = sum(finding.lost_tokens for finding in self.prompts.findings) + sum(self.prompts.compactions.values())
        return max(self.ledger.prompt_changed - told, 0)

    def first_token_times(self, *, hit: bool) -> list[float]:
        reports = (o for o in self.reports.values() if is_hit(o.cached_tokens, o.prompt_tokens) == hit)
        return [report.ttft_ms for report in reports if report.ttft_ms is not None]
