"""Where uncached tokens went. The lines of a ledger sum to them exactly; docs/findings.md has the method."""

from typing import NamedTuple


class Reason(NamedTuple):
    """One line of a ledger."""

    # Its key in JSON. Two caches can word one key differently.
    key: str
    name: str
    meaning: str
    # On a page.
    colour: str


FIRST_SEEN = Reason("first_seen", "first seen", "text that no related prompt had sent", "#6f8fd8")
PROMPT_CHANGED = Reason("prompt_changed", "prompt changed", "sent before, but after text that changed", "#dc4c64")
BLOCK_ROUNDING = Reason("block_rounding", "block rounding", "matched, but short of a full block", "#8a91a8")
ENTRY_ROUNDING = Reason("block_rounding", "rounding", "matched, but after the last place that is cached", "#8a91a8")
EVICTED = Reason("evicted", "eviction", "was cached, and had been evicted", "#e08a2e")
CLEARED = Reason("cleared", "cleared", "was cached before the cache was reset", "#5c8d86")
OTHER_REPLICA = Reason("other_replica", "routing", "was cached on another replica", "#9766d6")
ISOLATED = Reason("isolated", "isolation", "was cached for another tenant", "#2a9fb0")
NOT_KEPT = Reason("not_kept", "not kept", "computed, but no window or state was kept", "#c861b4")
NOT_STORED_YET = Reason("not_kept", "not kept", "sent before, and not stored by the provider", "#c861b4")
OVERWRITTEN = Reason("overwritten", "slot overwritten", "was in a slot that another request took", "#d9683a")
NOT_RESTORED = Reason("not_restored", "slot not restored", "the server had it, and did not use it", "#8d7a5c")
NOT_READ = Reason("not_restored", "not read", "sent before, but the request asks for its logprobs", "#8d7a5c")
ABSENT = Reason("absent", "absent", "was sent before, but was not cached yet", "#b8a03a")
EXPIRED = Reason("expired", "expiry", "was cached, and had lain unused too long", "#e08a2e")
SETTING_CHANGED = Reason("setting_changed", "setting changed", "was cached under other settings", "#9766d6")
UNDER_MINIMUM = Reason("under_minimum", "under minimum", "sent before, but too short to be cached", "#2a9fb0")
NO_BREAKPOINT = Reason("no_breakpoint", "breakpoint", "sent before, but no mark in reach ended it", "#d9683a")
UNKNOWN = Reason("unknown", "unknown", "the log does not show why", "#e08a2e")

# Reports list them in the order above.
_ORDER = [value for value in tuple(globals().values()) if isinstance(value, Reason)]
_ALWAYS_IN_JSON = [why.key for why in (FIRST_SEEN, BLOCK_ROUNDING, PROMPT_CHANGED, EVICTED, OTHER_REPLICA, ISOLATED)]


class Ledger(dict[Reason, int]):
    """Like a `Counter`, which takes five times as long to make."""

    __slots__ = ()

    def __missing__(self, _: Reason) -> int:
        return 0

    def rows(self) -> list[tuple[Reason, int]]:
        """The lines that have tokens."""
        return [(reason, self[reason]) for reason in sorted(self, key=_ORDER.index) if self[reason]]

    def as_json(self) -> dict[str, int]:
        lines = {reason.key: tokens for reason, tokens in self.items() if tokens or reason == UNKNOWN}
        return dict.fromkeys(_ALWAYS_IN_JSON, 0) | lines
