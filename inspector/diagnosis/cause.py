"""What a detector concludes: a named cause, and the fixes that can be replayed for it."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from inspector.diagnosis.excerpt import Excerpt
from inspector.diagnosis.ledger import PROMPT_CHANGED, Reason
from inspector.logs.request import Prompt, Request

Kind = Literal[
    "volatile_value",
    "unstable_order",
    "content_moved",
    "history_rewritten",
    "tool_set_changed",
    "whitespace",
    "template",
    "short_prefix",
    "isolation",
    "eviction",
    "routing",
    "diverged",
    "cleared",
    "absent",
    "not_kept",
    "preemption",
    "slot_overwritten",
    "slot_not_restored",
    "cache_off",
    "breakpoint",
    "expiry",
    "under_minimum",
    "parallel_writes",
    "setting_changed",
    "unread_writes",
    "system_changed",
    "opening_held",
    "unknown",
]
# Short forms, which the proxy prints without its dashboard, and which the dashboard's `cause:` search takes.
_LABELS: dict[Kind, str] = {
    "volatile_value": "value",
    "unstable_order": "order",
    "content_moved": "moved",
    "history_rewritten": "history",
    "tool_set_changed": "tools",
    "whitespace": "spacing",
    "template": "chat",
    "short_prefix": "short",
    "isolation": "tenant",
    "eviction": "evicted",
    "diverged": "opening",
    "not_kept": "unkept",
    "preemption": "preempt",
    "slot_overwritten": "slot",
    "slot_not_restored": "slot",
    "cache_off": "off",
}
# An application and a mechanism. The losses with one key make one finding.
FindingKey = tuple[int, str]


def name_of(kind: Kind) -> str:
    """What every screen and report calls a cause. JSON has the same words."""
    return kind.replace("_", " ")


class Traffic(Struct, frozen=True):
    """What a fix is applied to."""

    # In the order they were sent.
    requests: Sequence[Request]
    # By index, the request before it in its conversation.
    previous: Mapping[int, int]
    # What the detectors noted, such as the keys of the pieces that vary.
    notes: frozenset[str] = frozenset()
    # The requests whose history another fault changes.
    spared: frozenset[int] = frozenset()


class Stage(IntEnum):
    """Fixes are applied in this order, as each builds on what those before it left steady."""

    NORMALISE = 0
    KEEP_HISTORY = 1
    KEEP_OPENING = 2
    MOVE = 3


class Effect(Enum):
    """How a fix changes what the model sees."""

    NONE = ""
    REORDERS = "the same items in another order"
    MOVES = "text in another place"
    KEEPS = "earlier text as it was first sent, and changes after it"
    OUT_OF_SYSTEM = "text of the system prompt in a later message"
    MASKS = "the mask from the first time on"
    MORE_TOOLS = "more tools, and a line that says which it may call"
    SETTINGS = "other template settings"
    PARAMETERS = "other parameters"
    IN_WORDS = "a request in words where a parameter bound it"


class Fix(Struct, frozen=True):
    # Gives each request's new prompt.
    apply: Callable[[Traffic], list[Prompt]]
    stage: Stage
    effect: Effect


class Cause(Struct, frozen=True):
    kind: Kind
    where: str
    # A few words, and one sentence on what to change. Neither holds prompt text.
    title: str
    advice: str
    # The earlier request's text, then this one's.
    evidence: tuple[Excerpt, ...] = ()
    fixes: tuple[Fix, ...] = ()
    notes: frozenset[str] = frozenset()
    # Causes with one mechanism are one fault, though it looks different from request to request. By default, the kind.
    mechanism: str = ""
    # Between two conversations: the stable text just before what varies and just after it.
    anchors: tuple[str, str] | None = None
    # What sort of value varies, such as "clock", where that is known.
    value_name: str = ""
    # Whether text can repeat in this way by chance, as passages that are retrieved from one corpus do.
    may_be_chance: bool = False
    # Whether the conversation was made shorter. That is a fault only if it is done often.
    trims: bool = False
    # Whether it is reported and yet fails no gate, as it may well be healthy.
    is_advisory: bool = False
    # The line of the ledger that its tokens go to.
    reason: Reason = PROMPT_CHANGED

    @property
    def name(self) -> str:
        return name_of(self.kind)

    @property
    def label(self) -> str:
        return self.value_name or _LABELS.get(self.kind, self.kind)

    def finding_key(self, application: int) -> FindingKey:
        return application, self.mechanism or self.kind


class Loss(NamedTuple):
    cause: Cause
    tokens: int
