"""What an analysis found."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, field

from engine import events as ev
from inspector.analysis.capacity import Capacity
from inspector.analysis.first_token import is_hit
from inspector.analysis.ledger import Ledger, total
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.diagnosis.cause import Cause, Kind
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.logs.request import Input, Request, Skipped
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.replay import CacheOptions


class Diagnosed(Struct, frozen=True):
    prompt: TokenizedRequest
    diagnosis: Diagnosis

    @property
    def index(self) -> int:
        return self.prompt.index

    @property
    def prompt_tokens(self) -> int:
        return self.prompt.num_tokens


class Outcome(Diagnosed, frozen=True):
    replica: int
    cached_tokens: int
    # Long enough to hit, and its first block did not.
    leading_miss: bool
    ledger: Ledger
    evicted_by: int | None
    ttft_ms: float | None
    # What cost it most, of the causes that something can be done about.
    cause: Kind | None = None

    @property
    def early_break(self) -> bool:
        """Its match ends near the front, although most of what follows has been sent before."""
        rest = self.prompt_tokens - self.cached_tokens
        return 0 < self.cached_tokens <= self.prompt_tokens / 4 and self.ledger.prompt_changed >= rest / 2

    @property
    def reported(self) -> int | None:
        """The cached tokens that the server itself counted."""
        return self.prompt.request.reported_cached_tokens


class Finding(Struct, frozen=True):
    cause: Cause
    # The tokens that it cost each request, by index.
    losses: Mapping[int, int]
    # None for what concerns the whole cache.
    application: int | None
    # The requests that the evidence is quoted from.
    quoted: tuple[int, ...] = ()
    # Figures that the advice rests on, as a sentence.
    detail: str = ""
    hit_rate_after_fix: float | None = None

    @property
    def lost_tokens(self) -> int:
        return sum(self.losses.values())

    @property
    def examples(self) -> list[int]:
        return sorted(index for index, _ in Counter(self.losses).most_common(3))


class RouterResult(Struct, frozen=True):
    name: str
    hit_rate: float
    # The share of all requests that its busiest replica gets.
    busiest: float


class Tenant(Struct, frozen=True):
    salt: str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int


class Comparison(Struct, frozen=True):
    """Our counts against the server's, over the requests for which the log has them."""

    requests: int
    predicted_tokens: int
    reported_tokens: int
    # Largest difference first.
    differing: list[Outcome]


class Analysis(Struct, frozen=True, dict=True):
    model: str
    # None when the log came as token ids.
    tokenizer: str | None
    cache: CacheOptions
    inputs: list[Input]
    by_time: bool
    # By index, in input order.
    outcomes: dict[int, Outcome]
    evictions: int
    shared_prefixes: list[SharedPrefix]
    capacity: Capacity
    routers: list[RouterResult]
    # Largest loss first.
    findings: list[Finding]
    # With every fix of the prompts made: the rate, and the requests that changed.
    hit_rate_after_fixes: float | None
    fixed: dict[int, Request]
    # Pairs of requests: one that hit, and the one of another user whose text it hit.
    exposures: list[tuple[int, int]]
    skipped: list[Skipped]
    estimated: bool
    warnings: list[str] = field(default_factory=list)
    # The engine that ran the log, if one did, and why it ended before the log did.
    engine: ev.Ready | None = None
    failure: str | None = None

    @cached_property
    def prompt_tokens(self) -> int:
        return sum(outcome.prompt_tokens for outcome in self.outcomes.values())

    @cached_property
    def cached_tokens(self) -> int:
        return sum(outcome.cached_tokens for outcome in self.outcomes.values())

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @cached_property
    def ledger(self) -> Ledger:
        return total(outcome.ledger for outcome in self.outcomes.values())

    @cached_property
    def leading_misses(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.leading_miss]

    @cached_property
    def early_breaks(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.early_break]

    def tenants(self) -> list[Tenant]:
        """Most tokens first. Empty for a log without salts."""
        groups: dict[str | None, list[Outcome]] = {}
        for outcome in self.outcomes.values():
            groups.setdefault(outcome.prompt.request.salt, []).append(outcome)
        tenants = [
            Tenant(salt, len(group), sum(o.prompt_tokens for o in group), sum(o.cached_tokens for o in group))
            for salt, group in groups.items()
        ]
        return sorted(tenants, key=lambda tenant: -tenant.prompt_tokens) if any(groups) else []

    @cached_property
    def comparison(self) -> Comparison | None:
        pairs = [(outcome, outcome.reported) for outcome in self.outcomes.values() if outcome.reported is not None]
        if not pairs:
            return None
        gaps = sorted(pairs, key=lambda pair: -abs(pair[0].cached_tokens - pair[1]))
        return Comparison(
            requests=len(pairs),
            predicted_tokens=sum(outcome.cached_tokens for outcome, _ in pairs),
            reported_tokens=sum(reported for _, reported in pairs),
            differing=[outcome for outcome, reported in gaps if outcome.cached_tokens != reported],
        )

    def first_token_times(self, *, hit: bool) -> list[float]:
        outcomes = (o for o in self.outcomes.values() if is_hit(o.cached_tokens, o.prompt_tokens) == hit)
        return [outcome.ttft_ms for outcome in outcomes if outcome.ttft_ms is not None]
