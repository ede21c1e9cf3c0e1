"""The same calls on a hosted cache with other prompts, marks or limits, for the figures of each fix."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import asdict, replace

from inspector.analysis.fixes import Fixes, FixEvaluator, Replayed
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Totals
from inspector.predict.hosted.cache import ALL_LIMITS, Limit, replay
from inspector.predict.hosted.call import HostedCall, call_of
from inspector.predict.hosted.encoder import HostedEncoder
from inspector.predict.hosted.placement import with_long_lifetime, with_marks_placed
from inspector.predict.hosted.prefixes import PrefixMaker
from inspector.predict.hosted.rules import Rules
from inspector.predict.keys import KeyedRequest
from inspector.prompts.prices import Counts, Pricing
from inspector.prompts.tokenized import TokenizedRequest

# The requests that a fix changes, by index.
Changes = Mapping[int, Request]


class Trial(Struct, frozen=True):
    totals: Totals
    # Its cost at an input price of 1, which ranks two trials even where no price is known.
    weight: float
    changes: Changes
    counts: Mapping[int, Counts]


class HostedReplays:
    def __init__(
        self,
        calls: Sequence[HostedCall],
        reports: Sequence[MissReport],
        encoder: HostedEncoder,
        maker: PrefixMaker,
        pricing: Pricing | None,
    ) -> None:
        """Both lists have one entry for each request, in order of arrival."""
        self.calls, self.reports = calls, reports
        self._encoder, self._maker, self._pricing = encoder, maker, pricing
        self._call_of = {call.prompt.index: call for call in calls}
        self.now = self.run()

    def run(
        self,
        changes: Changes | None = None,
        limits: Limit = ALL_LIMITS,
        edit: Callable[[HostedCall], HostedCall] | None = None,
    ) -> Trial:
        prompts = self._encoder.encode_all((changes or {}).values())
        changed = {prompt.index: self._resized(prompt) for prompt in prompts if isinstance(prompt, TokenizedRequest)}
        calls = [changed.get(call.prompt.index, call) for call in self.calls]
        calls = list(map(edit, calls)) if edit else calls
        counts = [served.counts for served in replay(calls, self._maker, limits)]
        pairs = list(zip(calls, counts, strict=True))
        cost = (
            sum(self._pricing.cost(call.prompt.request, own, call.rules.factors) for call, own in pairs)
            if self._pricing
            else 0.0
        )
        totals = Totals(sum(own.prompt for own in counts), sum(own.read for own in counts), cost=cost)
        weight = sum(call.rules.factors.of(own) for call, own in pairs)
        return Trial(totals, weight, changes or {}, {call.prompt.index: own for call, own in pairs})

    def _resized(self, prompt: TokenizedRequest) -> HostedCall:
        """Its usage is of another request now. Only its size still tells something: how the two tokenizers compare."""
        old = self._call_of[prompt.index]
        size = old.prompt.request.reported_prompt_tokens
        request = replace(
            prompt.request,
            reported_prompt_tokens=size and round(size * prompt.num_tokens / old.prompt.num_tokens),
            reported_cached_tokens=None,
            reported_written_tokens=None,
        )
        return call_of(replace(prompt, request=request), old.rules)

    @property
    def has_long_gaps(self) -> bool:
        """Whether some application pauses for longer than an entry lives."""
        pairs = (
            map(self._call_of.__getitem__, pair)
            for group in self.groups_with(self._call_of)
            for pair in pairwise(group)
        )
        return any(
            (call.prompt.request.time or 0) - (before.prompt.request.time or 0) > call.rules.lifetime
            for before, call in pairs
        )

    def cheapest(self, *trials: Trial) -> Trial:
        """The first of those that cost least."""
        return min(trials, key=lambda trial: trial.totals.cost or trial.weight)

    def rules_of(self, request: Request) -> Rules:
        return self._call_of[request.index].rules

    def groups_with(self, indexes: Collection[int]) -> list[list[int]]:
        """Groups all requests by application and model, and gives the groups that have any of these indexes."""
        groups: dict[tuple[int, str], list[int]] = {}
        for report in self.reports:
            groups.setdefault((report.diagnosis.application, report.prompt.model), []).append(report.index)
        return [group for group in groups.values() if any(index in indexes for index in group)]

    def request(self, index: int, changes: Changes) -> Request:
        return changes.get(index) or self._call_of[index].prompt.request

    def with_marks(self, indexes: Collection[int], changes: Changes) -> Changes:
        placed = dict(changes)
        for group in self.groups_with(indexes):
            if self._call_of[group[0]].rules.takes_marks:
                long = any(any(self._call_of[index].marks.values()) for index in group)
                requests = with_marks_placed(
                    [self.request(index, changes) for index in group], self.rules_of, long=long
                )
                placed |= {request.index: request for request in requests}
        return placed

    def with_long_lifetime(self, indexes: Collection[int], changes: Changes) -> Changes:
        calls = (self._call_of[index] for group in self.groups_with(indexes) for index in group)
        longer = {
            call.prompt.index: with_long_lifetime(self.request(call.prompt.index, changes), call.rules)
            for call in calls
            if call.rules.long_ttl
        }
        return {**changes, **longer}


class HostedFixEvaluator(FixEvaluator):
    """Its own replays, on a cache that keeps everything, tell whether a fix mends the text. `replays` gives figures."""

    def __init__(self, replays: HostedReplays, encoder: HostedEncoder, ideal: Deployment) -> None:
        super().__init__(replays.reports, encoder, ideal)
        self._replays = replays
        self._scale = replays.now.totals.prompt_tokens / sum(report.prompt.num_tokens for report in replays.reports)

    def _totals(self, keyed_requests: Sequence[KeyedRequest], fixes: Fixes) -> Replayed:
        ideal, replays = super()._totals(keyed_requests, fixes), self._replays
        least = round(ideal.least_computed * self._scale)
        best, also = replays.run(self.apply(fixes)) if fixes else replays.now, list[str]()
        changed, unfixed = best.changes, self.replay(()) if fixes else None
        for name, more in (
            ("places the cache marks", replays.with_marks),
            ("asks for the longer lifetime", replays.with_long_lifetime),
        ):
            # Only while the fix wins less than half of what it would on a cache that keeps everything.
            if unfixed and 2 * (unfixed.computed - best.totals.computed) < unfixed.least_computed - least:
                trial = replays.run(more(changed, best.changes))
                if replays.cheapest(best, trial) is trial:
                    best, also = trial, [*also, name]
        return Replayed(**asdict(best.totals), least_computed=least, side_effects=ideal.side_effects, also=tuple(also))
