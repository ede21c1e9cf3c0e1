"""What the attributor says of one request. The reports and the dashboard both show it."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from engine.events import CallServed
from inspector.diagnosis.cause import Cause, FindingKey, Kind, Loss
from inspector.diagnosis.diagnoser import NOT_COMPARED, Diagnosis
from inspector.diagnosis.ledger import FIRST_SEEN, PROMPT_CHANGED, UNKNOWN, Ledger, Reason
from inspector.logs.request import Request
from inspector.prompts.prices import Counts, reported_counts
from inspector.prompts.tokenized import TokenizedRequest

# The keys that are part of a finding, each with that finding's cause.
Confirmed = Mapping[FindingKey, Cause]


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
    # On a hosted cache, these and all other figures here are in the provider's tokens. The prompt's ids are ours.
    counts: Counts
    ledger: Ledger
    # Long enough to hit, and its first block did not.
    leading_miss: bool = False
    # What the cache cost it, which is certain. What its text cost it is in the diagnosis.
    cache_losses: tuple[Loss, ...] = ()
    # Each with the tokens that it took, in the order of the prompt.
    evictions: tuple[tuple[Eviction, int], ...] = ()
    replica: int = 0
    call: CallServed | None = None
    ttft_ms: float | None = None
    # The part of its read that came from an offload tier.
    offload_tokens: int = 0
    # Known once it has ended. What it computed a second time is in no line of the ledger.
    preemptions: int = 0
    recomputed_tokens: int = 0

    @staticmethod
    def unreplayed(request: Request) -> "MissReport":
        """For a request that has no prompt for this cache. It has its server's counts, where the log has those."""
        counts = reported_counts(request, Counts(0)) or Counts(0)
        ledger = Ledger({UNKNOWN: counts.prompt - counts.read} if counts.prompt else {})
        return MissReport(TokenizedRequest.empty(request), NOT_COMPARED, counts, ledger)

    @property
    def request(self) -> Request:
        return self.prompt.request

    @property
    def application(self) -> int | None:
        """As users see it: from 1, and None without a prompt."""
        return self.diagnosis.application + 1 if self.prompt.num_tokens else None

    @property
    def index(self) -> int:
        return self.prompt.request.index

    @property
    def prompt_tokens(self) -> int:
        return self.counts.prompt

    def as_billed(self, tokens: int) -> int:
        """A count of our tokens in this prompt, as about how many of its provider's they are."""
        return round(tokens * self.prompt_tokens / self.prompt.num_tokens) if self.call and tokens else tokens

    @property
    def cached_tokens(self) -> int:
        return self.counts.read

    @property
    def early_break(self) -> bool:
        """Its match ends near the front, although most of what follows has been sent before."""
        rest = self.prompt_tokens - self.cached_tokens
        return 0 < self.cached_tokens <= self.prompt_tokens / 4 and self.ledger[PROMPT_CHANGED] >= rest / 2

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
                named = cause if cause.kind == main.kind else replace(main, evidence=cause.evidence, where=cause.where)
                first = of_text.get(main.kind, Loss(named, 0))
                of_text[main.kind] = Loss(first.cause, first.tokens + tokens)
        return sorted((*self.cache_losses, *of_text.values()), key=attrgetter("tokens"), reverse=True)

    def cause(self, confirmed: Confirmed) -> Cause | None:
        """What cost it most."""
        losses = self.losses(confirmed) if self.cache_losses or self.diagnosis.losses else None
        return losses[0].cause if losses else None


def ledger_of(counts: Counts, matched: int, diagnosis: Diagnosis, losses: Iterable[Loss], rounding: Reason) -> Ledger:
    """`matched` tokens had been sent before, as a prefix. Those that are in no read and no loss go to `rounding`."""
    changed = min(diagnosis.changed_tokens, counts.prompt - matched)
    ledger = Ledger({FIRST_SEEN: counts.prompt - matched - changed, PROMPT_CHANGED: changed})
    ledger[rounding] = matched - counts.read
    for cause, tokens in losses:
        ledger[rounding] -= tokens
        ledger[cause.reason] += tokens
    return ledger


def scaled(diagnosis: Diagnosis, scale: float) -> Diagnosis:
    """From our tokens to a provider's, of which there are `scale` for each of ours."""
    return replace(
        diagnosis,
        shared_tokens=round(diagnosis.shared_tokens * scale),
        removed_tokens=round(diagnosis.removed_tokens * scale),
        losses=tuple(Loss(cause, round(tokens * scale)) for cause, tokens in diagnosis.losses),
    )
