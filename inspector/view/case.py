"""What is known of one prompt's miss."""

from typing import Literal

from msgspec import Struct

from inspector.diagnosis.cause import Cause, Kind
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.prompts.tokenized import TokenizedRequest

# Beyond a log's kinds: the cache was cleared; or the prefix was sent before, and we did not see where it went.
ReasonKind = Kind | Literal["cleared", "uncached"]

# At most 7 letters, for a column.
_LABELS: dict[ReasonKind, str] = {
    "unstable_order": "order",
    "content_moved": "moved",
    "history_rewritten": "history",
    "tool_set_changed": "tools",
    "whitespace": "spacing",
    "template": "chat",
    "short_prefix": "short",
    "isolation": "tenant",
    "eviction": "evicted",
    "uncached": "absent",
    "diverged": "opening",
}
COLD = "cold"
# In place of a file's name, for a prompt that was sent again fixed. Its line is then the first one's id.
FIXED = "repaired"


class Departure(Struct, frozen=True):
    """How a key left the cache."""

    # The event, and the request that it made room for. None for a clear.
    number: int
    request: int | None


class Reason(Struct, frozen=True):
    cause: Cause
    tokens: int
    # The earlier request that had these tokens.
    earlier: int | None
    # Each with the tokens that it took, most first.
    departures: tuple[tuple[Departure, int], ...] = ()
    # In place of the cause's kind.
    live_kind: ReasonKind | None = None

    @property
    def kind(self) -> ReasonKind:
        return self.live_kind or self.cause.kind

    @property
    def label(self) -> str:
        if self.kind == "volatile_value":
            # "A clock changes…", "An id changes…"
            return self.cause.title.split()[1] if self.cause.title.endswith("stable text") else "value"
        return _LABELS.get(self.kind, self.kind)


class Case(Struct, frozen=True):
    # Its index is the prompt's id.
    prompt: TokenizedRequest
    # None when prompts came faster than they could be compared.
    diagnosis: Diagnosis | None = None
    # The earlier prompt to show it against: its relative, or else the one with the longest shared prefix.
    earlier: TokenizedRequest | None = None
    # From its admission on. Largest loss first.
    reasons: tuple[Reason, ...] = ()

    @property
    def departure(self) -> Departure | None:
        return next((reason.departures[0][0] for reason in self.reasons if reason.departures), None)
