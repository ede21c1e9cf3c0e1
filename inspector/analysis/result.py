"""What an analysis found."""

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
from inspector.analysis.reported import Comparison, compare_with_server
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.diagnosis.miss_report import Confirmed, Ledger, MissReport
from inspector.hosted.cache import Served
from inspector.hosted.call import HostedCall
from inspector.logs.request import Log, Skipped
from inspector.prompts.encoder import Encoder
from inspector.simulation.deployment import Deployment


class Tenant(Struct, frozen=True):
    salt: str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int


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
    # Whether the log's durations have any request running when the next one comes.
    overlaps: bool
    # By index, in rising order.
    reports: dict[int, MissReport]
    evictions: int
    shared_prefixes: list[SharedPrefix]
    capacity: Capacity
    routers: list[RouterResult]
    # Largest loss first.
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

    @cached_property
    def prompt_tokens(self) -> int:
        return sum(report.prompt_tokens for report in self.reports.values())

    @cached_property
    def cached_tokens(self) -> int:
        return sum(report.cached_tokens for report in self.reports.values())

    @cached_property
    def preemptions(self) -> int:
        return sum(report.preemptions for report in self.reports.values())

    @cached_property
    def recomputed_tokens(self) -> int:
        return sum(report.recomputed_tokens for report in self.reports.values())

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.total(report.ledger for report in self.reports.values())

    @cached_property
    def leading_misses(self) -> list[MissReport]:
        return [report for report in self.reports.values() if report.leading_miss]

    @cached_property
    def early_breaks(self) -> list[MissReport]:
        return [report for report in self.reports.values() if report.early_break]

    def tenants(self) -> list[Tenant]:
        """Most tokens first. Empty for a log without salts."""
        groups: dict[str | None, list[MissReport]] = {}
        for report in self.reports.values():
            groups.setdefault(report.prompt.request.salt, []).append(report)
        tenants = [
            Tenant(salt, len(group), sum(o.prompt_tokens for o in group), sum(o.cached_tokens for o in group))
            for salt, group in groups.items()
        ]
        return sorted(tenants, key=lambda tenant: -tenant.prompt_tokens) if any(groups) else []

    @cached_property
    def comparison(self) -> Comparison | None:
        return compare_with_server(self.reports.values())

    @cached_property
    def unexplained_tokens(self) -> int:
        """Text that was sent before and missed, and is part of no finding and no compaction."""
        told = sum(finding.lost_tokens for finding in self.prompts.findings) + sum(self.prompts.compactions.values())
        return max(self.ledger.prompt_changed - told, 0)

    def first_token_times(self, *, hit: bool) -> list[float]:
        reports = (o for o in self.reports.values() if is_hit(o.cached_tokens, o.prompt_tokens) == hit)
        return [report.ttft_ms for report in reports if report.ttft_ms is not None]
