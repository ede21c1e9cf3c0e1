"""What a detector concludes."""

from collections.abc import Callable, Sequence
from typing import Literal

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
]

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
