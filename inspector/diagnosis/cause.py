"""What a detector concludes."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from inspector.diagnosis.excerpt import Excerpt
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
]
# The two kinds that one fault can be taken for, from one request to the next.
ALIKE: tuple[Kind, ...] = ("volatile_value", "content_moved")
# At most 7 letters, for a column of the dashboard.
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
}
# An application, and a kind of fault or a place in its requests. The losses at one site are one fault.
Site = tuple[int, str]

# From an application's requests in order, and what its detectors noted, to each request's new prompt.
Fix = Callable[[Sequence[Request], frozenset[str]], list[Prompt]]


class Cause(Struct, frozen=True):
    kind: Kind
    where: str
    # A few words, and one sentence on what to change. Neither holds prompt text.
    title: str
    advice: str
    # The earlier request's text, then this one's.
    evidence: tuple[Excerpt, ...] = ()
    fix: Fix | None = None
    # For the fix: the keys of the pieces or items that vary.
    notes: frozenset[str] = frozenset()
    # For varying text, the stable text just before it and just after. A template has the same in every request.
    anchors: tuple[str, str] | None = None
    # What sort of value varies, such as "clock", where that is known.
    value_name: str = ""

    @property
    def label(self) -> str:
        return self.value_name or _LABELS.get(self.kind, self.kind)

    def site(self, application: int) -> Site:
        return application, self.where if self.kind in ALIKE else self.kind


class Loss(NamedTuple):
    cause: Cause
    tokens: int
