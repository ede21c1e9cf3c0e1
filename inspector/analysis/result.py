"""What an analysis found. A report asks for each part, and leaves out those that this cache does not have."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from engine import events as ev
from inspector.analysis.advisors.second_opinion import Disagreement
from inspector.analysis.capacity import Capacity
from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.first_token import is_hit
from inspector.analysis.history import History
from inspector.analysis.overview import Overview
from inspector.analysis.remedies import Remedy
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.analysis.sums import Sums
from inspector.logs.errors import UNSERVED
from inspector.logs.log import Log
from inspector.logs.request import Request, Skipped
from inspector.predict.protocol import CacheFacts, CacheSetup
from inspector.prompts.encoder import Encoder


class RouterResult(Struct, frozen=True):
    name: str
    hit_rate: float
    # The share of all requests that its busiest replica gets.
    busiest: float
    is_in_use: bool


class Analysis(Struct, frozen=True, dict=True):
    log: Log
    setup: CacheSetup
    encoder: Encoder
    history: History
    conclusion: Conclusion
    overview: Overview
    # The requests that are only counted, as they have no prompt for this cache.
    unreplayed: Sequence[Request]
    skipped: list[Skipped]
    # The requests that the fixes change, by index.
    fixed: Mapping[int, Request]
    evicted_blocks: int
    estimated: bool = False
    warnings: Sequence[str] = ()
    # The cache's settings under their JSON keys, and its lines under "Method".
    settings: Mapping[str, Any] = {}
    method: Sequence[str] = ()
    # Further sentences for the verdict.
    remarks: Sequence[str] = ()
    # Where the provider's own diagnosis of a miss is not ours.
    disagreements: Sequence[Disagreement] = ()
    capacity: Capacity | None = None
    remedies: Sequence[Remedy] = ()
    # An offload tier that no option named, and that the server's counts show.
    unnamed_tier: ev.OffloadRules | None = None
    shared_prefixes: Sequence[SharedPrefix] | None = None
    routers: Sequence[RouterResult] = ()
    # Pairs of requests: one that hit, and the one of another user whose text it hit.
    exposures: Sequence[tuple[int, int]] = ()
    # With steps of a guessed length: that length, and the hit rate at half of it and at twice.
    step_range: tuple[float, float, float] | None = None
    # The models and adapters that have a cache of their own, and the tokens that would also hit if all were one.
    partitions: int = 1
    lost_between_models: int = 0
    # Of the calls in `unreplayed` that have a prompt, by the rules of the cache that they went to.
    other_cache: "Analysis | None" = None
    other_cache_error: str | None = None
    # The engine that ran the log, if one did, and why it ended before the log did.
    engine: ev.Ready | None = None
    failure: str | None = None

    @cached_property
    def facts(self) -> CacheFacts:
        return self.setup.facts

    @property
    def sums(self) -> Sums:
        """Of all calls. Those that are not replayed have their server's counts."""
        return self.overview.whole

    @property
    def findings(self) -> Sequence[Finding]:
        return self.conclusion.findings

    @property
    def cost_after_plan(self) -> float | None:
        saved = self.conclusion.saved_cost
        return max(self.sums.cost - saved, 0) if saved and self.sums.priced else None

    @property
    def num_requests(self) -> int:
        return len(self.history) + len(self.unreplayed)

    @property
    def num_skipped(self) -> int:
        return len(self.skipped) + self.log.unlisted

    @property
    def bad_records(self) -> list[Skipped]:
        """An SDK retries a call that is refused, as for a rate limit, so such a call is no fault of the log."""
        return [skip for skip in self.skipped if not skip.reason.startswith(UNSERVED)]

    @property
    def is_compared(self) -> bool:
        """Whether it has a prediction, and the server's counts to set beside that."""
        return self.facts.unit is not None and self.history.sums.reported > 0

    def first_token_times(self, *, hit: bool) -> list[float]:
        reports = (one for one in self.history.reports if is_hit(one.cached_tokens, one.prompt_tokens) == hit)
        return [report.ttft_ms for report in reports if report.ttft_ms is not None]
