"""What the attributor says of one request. The reports and the dashboard both show it."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from inspector.diagnosis.cause import Cause, FindingKey, Kind, Loss
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.prompts.prices import Counts
from inspector.prompts.tokenized import TokenizedRequest

# The sites that are part of a finding, each with that finding's cause.
Confirmed = Mapping[FindingKey, Cause]
# These lines of the ledger are listed only where they have tokens.
_OF_SOME_SERVERS = frozenset(
    {
        "absent",
        "cleared",
        "not_kept",
        "overwritten",
        "not_restored",
        "expired",
        "setting_changed",
        "under_minimum",
        "no_breakpoint",
    }
)


class Ledger(Struct, frozen=True, gc=False):
    """Where the uncached tokens went. The lines sum to them exactly; docs/findings.md has the method."""

    first_seen: int = 0
    block_rounding: int = 0
    prompt_changed: int = 0
    evicted: int = 0
    other_replica: int = 0
    isolated: int = 0
    absent: int = 0
    not_kept: int = 0
    overwritten: int = 0
    not_restored: int = 0
    expired: int = 0
    setting_changed: int = 0
    under_minimum: int = 0
    no_breakpoint: int = 0
    cleared: int = 0

    @staticmethod
    def total(ledgers: Iterable["Ledger"]) -> "Ledger":
        return Ledger(*map(sum, zip(*map(astuple, ledgers), strict=True)))

    def lines(self) -> dict[str, int]:
        return {name: tokens for name, tokens in asdict(self).items() if tokens or name not in _OF_SOME_SERVERS}


class Eviction(Struct, frozen=True, gc=False):
    """How some keys left a cache."""

    # The request that needed the room, if that is known.
    by: int | None
    # Its number in a timeline, if there is one.
    event: int = -1
    cleared: bool = False
    # In one of llama-server's slots, and not for want of room.
    overwritten: bool = False


class MissReport(Struct, frozen=True):
    prompt: TokenizedRequest
    diagnosis: Diagnosis
    replica: int
    cached_tokens: int
    # Long enough to hit, and its first block did not.
    leading_miss: bool
    ledger: Ledger
    # What the cache cost it, which is certain. What its text cost it is in the diagnosis.
    cache_losses: tuple[Loss, ...]
    # Each with the tokens that it took, in the order of the prompt.
    evictions: tuple[tuple[Eviction, int], ...]
    ttft_ms: float | None = None
    # Known once it has ended. What it computed a second time is in no line of the ledger.
    preemptions: int = 0
    recomputed_tokens: int = 0
    # For a hosted cache: in its provider's tokens, as are all figures here. The prompt's ids are ours.
    hosted_counts: Counts | None = None

    @property
    def index(self) -> int:
        return self.prompt.request.index

    @property
    def prompt_tokens(self) -> int:
        return self.hosted_counts.prompt if self.hosted_counts else self.prompt.num_tokens

    @property
    def counts(self) -> Counts:
        return self.hosted_counts or Counts(self.prompt_tokens, self.cached_tokens)

    @property
    def early_break(self) -> bool:
        """Its match ends near the front, although most of what follows has been sent before."""
        rest = self.prompt_tokens - self.cached_tokens
        return 0 < self.cached_tokens <= self.prompt_tokens / 4 and self.ledger.prompt_changed >= rest / 2

    @property
    def evicted_by(self) -> int | None:
        """The request that evicted the block where its hit ended."""
        return self.evictions[0][0].by if self.evictions else None

    @property
    def reported(self) -> int | None:
        """The cached tokens that the server itself counted."""
        return self.prompt.request.reported_cached_tokens

    def losses(self, confirmed: Confirmed) -> list[Loss]:
        """Its causes, largest first. A change in its text is one only if it is part of a finding.

        One request cannot tell a fault from text that repeats by chance. A pattern that a fix wins back can.
        """
        of_text: dict[Kind, Loss] = {}
        for cause, tokens in self.diagnosis.losses:
            if tokens and (main := confirmed.get(cause.finding_key(self.diagnosis.application))):
                own = cause if cause.kind == main.kind else replace(main, evidence=cause.evidence, where=cause.where)
                first = of_text.get(main.kind, Loss(own, 0))
                of_text[main.kind] = Loss(first.cause, first.tokens + tokens)
        return sorted((*self.cache_losses, *of_text.values()), key=attrgetter("tokens"), reverse=True)

    def cause(self, confirmed: Confirmed) -> Cause | None:
        """What cost it most."""
        losses = self.losses(confirmed) if self.cache_losses or self.diagnosis.losses else None
        return losses[0].cause if losses else None
