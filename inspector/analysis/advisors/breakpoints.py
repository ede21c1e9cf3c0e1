"""Other breakpoints and lifetimes for a hosted cache, as changes that can be replayed."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.faults import is_in_system_prompt
from inspector.analysis.finding import Finding
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.diagnosis.alignment import align
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.compare import compare
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.parting import Parting, TokenBreak
from inspector.logs.request import Request
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.placement import (
    Placement,
    placement_for,
    with_breakpoints_placed,
    with_long_lifetime,
    with_short_lifetime,
    without_breakpoints,
)
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.replay import Totals
from inspector.prompts.prices import Counts

Group = tuple[int, ...]
# The stages of the edits. Settings come first, at 0.
_PLACE, _LIFETIME = 1, 2
# The last writes of any log are never read. Among fewer calls, or for a smaller saving, that may be all there is.
_LEAST_CALLS = 10
_WORTH_FEWER_WRITES = 0.95
_UNREAD = partial(Cause, "unread_writes", title="Cache writes cost more than their reads save")


class BreakpointAdvisor(Advisor):
    edits_requests = True

    def __init__(self, replayer: Replayer) -> None:
        super().__init__(replayer)
        assert isinstance(replayer.setup, HostedSetup)
        self.setup = replayer.setup

    @cached_property
    def calls(self) -> dict[int, HostedCall]:
        return {keyed.prompt.index: self.setup.call(keyed) for keyed in self.replayer.keyed}

    @cached_property
    def _groups(self) -> tuple[Group, ...]:
        """The indexes of all requests, by application and model."""
        groups: dict[tuple[int, str], list[int]] = {}
        for report in self.history.reports:
            groups.setdefault((report.diagnosis.application, report.prompt.model), []).append(report.index)
        return tuple(map(tuple, groups.values()))

    def groups_with(self, indexes: Collection[int]) -> tuple[Group, ...]:
        return tuple(group for group in self._groups if any(index in indexes for index in group))

    def change_in(self, report: MissReport) -> Cause | None:
        """What parts it from the nearest request. The diagnoser passes over a change with little text after it."""
        earlier = report.diagnosis.nearest
        if not earlier or Parting.of(earlier, report.prompt).relation:
            return None
        token_break = TokenBreak.between(self.replayer.encoder, earlier, report.prompt)
        named = (cause for cause, _ in compare(token_break, align(earlier.request, report.request)))
        # A hosted cache has no template to blame.
        unnamed = Cause("unknown", "", "", "", token_break.evidence)
        return next((cause for cause in named if cause.kind != "template"), unnamed)

    def with_evidence(self, finding: Finding, index: int) -> Finding:
        """With the two texts of this request's change, and its name."""
        report = self.history[index]
        if not (report.diagnosis.nearest and (change := self.change_in(report))):
            return finding
        return replace(
            finding.with_note(f"{change.title}, at {change.where}.") if change.title else finding,
            cause=replace(finding.cause, evidence=change.evidence),
            quoted=(report.diagnosis.nearest.index, index),
            in_system_prompt=is_in_system_prompt(change, report),
        )

    def _passed_over(self, group: Group) -> list[int]:
        """The turns that do not repeat most of what the turn before them wrote, if that is the rule here."""
        reports = (self.history[index] for index in group)
        turns = [(one, self.history[at].counts) for one in reports if (at := one.diagnosis.previous) in self.calls]
        found = [one.index for one, before in turns if one.diagnosis.shared_tokens < before.read + before.written / 2]
        return found if len(found) > max(len(turns) / 2, 1) else []

    def placing(self, indexes: Collection[int]) -> tuple[Change, str]:
        """Breakpoints by a rule, in the groups that have any of these requests; and the largest group's rule."""
        groups = [group for group in self.groups_with(indexes) if self.calls[group[0]].rules.takes_breakpoints]
        rules = {group: self._placement(group) for group in sorted(groups, key=len, reverse=True)}
        edits = tuple(
            Edit(partial(self._placed, rule, self._has_long_lifetime(group)), (group,), _PLACE)
            for group, rule in rules.items()
            if rule.words
        )
        return Change(edits=edits), next(filter(None, (rule.words for rule in rules.values())), "")

    def lengthening(self, indexes: Collection[int]) -> Change:
        groups = tuple(group for group in self.groups_with(indexes) if self.calls[group[0]].rules.long_ttl)
        return Change(edits=(Edit(self._lengthened, groups, _LIFETIME),))

    def _placement(self, group: Group) -> Placement:
        return placement_for([self.calls[index].prompt.request for index in group])

    def _has_long_lifetime(self, group: Group) -> bool:
        return any(any(self.calls[index].breakpoints.values()) for index in group)

    def _placed(self, placement: Placement, is_long: bool, requests: list[Request]) -> Iterator[Request]:
        ttl = self.setup.rules_of(requests[0]).long_ttl if is_long else None
        return with_breakpoints_placed(requests, placement, self.setup.rules_of, ttl)

    def _lengthened(self, requests: list[Request]) -> Iterator[Request]:
        return (with_long_lifetime(request, self.setup.rules_of(request)) for request in requests)

    def last_steps(self, made: Sequence[Finding]) -> list[Finding]:
        """Each application that no step is about gets the first way to write less that is about the cheapest."""
        faulty = {index for step in made for index in step.losses}
        # A history that the log lacks may well read those writes.
        faulty.update(index for index, call in self.calls.items() if call.prompt.request.is_partial)
        healthy = [group for group in self._groups if faulty.isdisjoint(group)]
        # The few calls that a sample has of an application do not tell whether later ones read their writes.
        healthy = [group for group in healthy if self.replayer.shows_enough(group, _LEAST_CALLS)]
        # Prompts that share nothing are one group.
        healthy = [*(g for g in healthy if len(g) > 1), tuple(g[0] for g in healthy if len(g) == 1)]
        healthy = [group for group in healthy if len(group) >= _LEAST_CALLS or self._passed_over(group)]
        base = self.replayer.combined(step.change for step in made)
        shares, chosen = (self.replayer.shares(base) if healthy else None) or {}, dict[Cause, Finding]()
        for group in healthy if shares else ():
            before, factors, best = Totals.sum(shares[at] for at in group), self.calls[group[0]].rules.factors, None
            least = before.weight
            if factors.of(Counts(before.prompt_tokens, before.cached_tokens)) >= _WORTH_FEWER_WRITES * least:
                continue
            # A group that fares the same alone is tried alone, or each group would cost replays of the whole log.
            alone = (self.replayer.shares(base, frozenset(group)) or {}) if len(group) < len(shares) else shares
            only = frozenset(group) if alone.items() <= shares.items() else None
            # With no marks every token is paid in full, which takes no replay to tell.
            may_go_unmarked = factors.of(Counts(before.prompt_tokens)) < least
            for cause, edit in self._ways_to_write_less(group, may_go_unmarked):
                after = self.replayer.shares(self.replayer.combined([base, Change(edits=(edit,))]), only) or shares
                tried = Totals.sum(after[at] for at in group)
                # More reads are no saving on writes. They are a finding on the breakpoints, or too few for one.
                gained = max(tried.cached_tokens - before.cached_tokens, 0)
                weight = tried.weight + factors.of(Counts(gained, 0, gained)) - factors.of(Counts(gained, gained))
                if weight < _WORTH_FEWER_WRITES * least:
                    least, best = weight, (cause, edit)
            if best:
                known = chosen.get(best[0], Finding(best[0], {}, None))
                if not known.losses and (turns := self._passed_over(group)):
                    known = self.with_evidence(known, turns[0])
                losses = dict.fromkeys(sorted((*known.losses, *group)), 0)
                chosen[best[0]] = replace(known, losses=losses, change=Change(edits=(*known.change.edits, best[1])))
        return list(chosen.values())

    def _ways_to_write_less(self, group: Group, may_go_unmarked: bool) -> Iterator[tuple[Cause, Edit]]:
        rules_of, is_long = self.setup.rules_of, self._has_long_lifetime(group)
        times = [time for at in group if (time := self.calls[at].prompt.request.time) is not None]
        # A shorter log cannot show that the pauses never come.
        if is_long and times and max(times) - min(times) > self.calls[group[0]].rules.long_lifetime:
            cause = _UNREAD("the lifetime", advice="Leave ttl out of the marks: the shorter lifetime is enough here.")
            yield cause, Edit(lambda requests: map(with_short_lifetime, requests), (group,), _LIFETIME)
        if may_go_unmarked:
            advice = "Send these requests with no marks: too little of them is read in its lifetime."
            edit = Edit(lambda requests: (without_breakpoints(one, rules_of(one)) for one in requests), (group,))
            yield _UNREAD("the cache marks", advice=advice), edit
        if (placement := self._placement(group)).words:
            edit = Edit(partial(self._placed, placement, is_long), (group,), _PLACE)
            yield _UNREAD("the cache marks", advice=placement.words), edit
