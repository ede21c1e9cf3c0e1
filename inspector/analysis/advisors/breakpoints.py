"""Tries other breakpoints and lifetimes on a hosted cache, and keeps those that make the input cheaper."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.finding import Conclusion, Finding
from inspector.analysis.replayer import Change, Edit, Replayer
from inspector.logs.request import Request
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.placement import (
    with_breakpoints_placed,
    with_long_lifetime,
    with_short_lifetime,
    without_breakpoints,
)
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.replay import Totals
from inspector.prompts.prices import Counts

Groups = tuple[tuple[int, ...], ...]
# A change of the breakpoints that leaves more than this share of the cost is not worth making.
_WORTH_A_CHANGE = 0.99
# The last writes of any log are never read. Among fewer calls, or for a smaller saving, that may be all there is.
_LEAST_CALLS = 10
_WORTH_FEWER_WRITES = 0.95


class BreakpointAdvisor(Advisor):
    def __init__(self, replayer: Replayer) -> None:
        super().__init__(replayer)
        assert isinstance(replayer.setup, HostedSetup)
        self.setup = replayer.setup

    @cached_property
    def calls(self) -> dict[int, HostedCall]:
        return {keyed.prompt.index: self.setup.call(keyed) for keyed in self.replayer.keyed}

    @cached_property
    def _groups(self) -> Groups:
        """The indexes of all requests, by application and model."""
        groups: dict[tuple[int, str], list[int]] = {}
        for report in self.history.reports:
            groups.setdefault((report.diagnosis.application, report.prompt.model), []).append(report.index)
        return tuple(map(tuple, groups.values()))

    def groups_with(self, indexes: Collection[int]) -> Groups:
        return tuple(group for group in self._groups if any(index in indexes for index in group))

    def placing(self, indexes: Collection[int]) -> Change:
        """Breakpoints where they pay, in the groups that have any of these requests."""
        groups = tuple(group for group in self.groups_with(indexes) if self.calls[group[0]].rules.takes_breakpoints)
        return Change(edits=(Edit(self._placed, groups),))

    def lengthening(self, indexes: Collection[int]) -> Change:
        groups = tuple(group for group in self.groups_with(indexes) if self.calls[group[0]].rules.long_ttl)
        return Change(edits=(Edit(self._lengthened, groups),))

    def _placed(self, requests: list[Request]) -> list[Request]:
        is_long = any(any(self.calls[request.index].breakpoints.values()) for request in requests)
        return with_breakpoints_placed(requests, self.setup.rules_of, long=is_long)

    def _lengthened(self, requests: list[Request]) -> list[Request]:
        return [with_long_lifetime(request, self.setup.rules_of(request)) for request in requests]

    def totals(self, change: Change) -> Totals:
        return self.replayer.totals(change) or self.replayer.now

    def cheapest(self, *changes: Change) -> Change:
        """The first of those that cost least."""
        return min(changes, key=lambda change: self.totals(change).cost or self.totals(change).weight)

    def pays(self, change: Change) -> bool:
        return self.cheapest(Change(), change) is change

    def _cost_ratio(self, change: Change, base: Change) -> float:
        after, before = self.totals(change), self.totals(base)
        return after.cost / before.cost if before.cost else after.weight / before.weight

    def versus(self, change: Change) -> str:
        """Its cost against the log's, as in "20% less"."""
        ratio = self._cost_ratio(change, Change())
        return f"{abs(ratio - 1):.0%} {'less' if ratio < 1 else 'more'}"

    def support(self, change: Change, ideal_saving: int) -> tuple[Change, list[str]]:
        changed, added = self.replayer.prompts(change) or {}, list[str]()
        for words, more in (
            ("places the cache marks", self.placing),
            ("asks for the longer lifetime", self.lengthening),
        ):
            # Only while the fix wins less than half of what it would on a cache that keeps everything.
            if 2 * (self.replayer.now.computed - self.totals(change).computed) < ideal_saving:
                supported = change + more(changed)
                if self.cheapest(change, supported) is supported:
                    change, added = supported, [*added, words]
        return change, added

    def with_all_fixes(self, found: Conclusion) -> Conclusion:
        """The fixed prompts, with breakpoints placed and the longer lifetime wherever that makes them cheaper."""
        unmarked = _requests_of(finding for finding in found.findings if finding.cause.kind == "breakpoint")
        expired = _requests_of(finding for finding in found.findings if finding.cause.kind == "expiry")
        moved = _requests_of(finding for finding in found.findings if finding.keys)
        fixed = Change(found.all_fixes.fixes)
        options = [fixed, fixed + self.placing(unmarked | moved)] if unmarked or moved else [fixed]
        if idle := expired | unmarked | (moved if self._has_long_gaps() else set()):
            options += [change + self.lengthening(idle) for change in options]
        most = _WORTH_A_CHANGE * self.totals(fixed).weight
        best = self.cheapest(fixed, *(change for change in options if self.totals(change).weight < most))
        best, on_writes = self._with_cheaper_writes(best, found.findings)
        if not best:
            return found
        before, after = self.replayer.now, self.totals(best)
        return replace(found, all_fixes=best, before_fixes=before, after_fixes=after, on_writes=on_writes)

    def _has_long_gaps(self) -> bool:
        """Whether some application pauses for longer than an entry lives."""
        pairs = (pair for group in self._groups for pair in pairwise(map(self.calls.__getitem__, group)))
        return any(
            (call.prompt.request.time or 0) - (before.prompt.request.time or 0) > call.rules.lifetime
            for before, call in pairs
        )

    def _with_cheaper_writes(self, best: Change, findings: Sequence[Finding]) -> tuple[Change, str | None]:
        """Writes can cost more than their reads save. No token is lost to them, so they are advice, and no finding.

        `best` has all other fixes. Each application gets the first change that is about the cheapest.
        """
        # Where a finding tells why writes are not read, that comes first. Prompts that share nothing are one group.
        faulty = _requests_of(findings)
        # A history that the log lacks may well read those writes.
        faulty.update(index for index, call in self.calls.items() if call.prompt.request.is_partial)
        healthy = [group for group in self._groups if faulty.isdisjoint(group)]
        healthy = [*(g for g in healthy if len(g) > 1), tuple(g[0] for g in healthy if len(g) == 1)]
        healthy = [group for group in healthy if len(group) >= _LEAST_CALLS]
        shares, weights = (self.replayer.shares(best) if healthy else None) or {}, dict[tuple[int, ...], float]()
        for group in healthy if shares else ():
            counts = (
                (self.calls[at].rules, Counts(shares[at].prompt_tokens, shares[at].cached_tokens)) for at in group
            )
            weight = sum(shares[at].weight for at in group)
            if sum(rules.factors.of(unwritten) for rules, unwritten in counts) < _WORTH_FEWER_WRITES * weight:
                weights[group] = weight
        chosen: dict[tuple[int, ...], tuple[str, Edit]] = {}
        for words, edit in self._ways_to_write_less(tuple(weights)).items() if weights else ():
            shares = self.replayer.shares(best + Change(edits=(edit,))) or shares
            for group in weights:
                if (weight := sum(shares[at].weight for at in group)) < _WORTH_FEWER_WRITES * weights[group]:
                    weights[group], chosen[group] = weight, (words, replace(edit, groups=(group,)))
        final = best + Change(edits=tuple(edit for _, edit in chosen.values()))
        if self.totals(final).weight >= _WORTH_A_CHANGE * self.totals(best).weight:
            return best, None
        ways = "; or ".join(dict.fromkeys(words for words, _ in chosen.values()))
        saving = f"{1 - self._cost_ratio(final, best):.0%} less{' again' if best else ''}"
        return final, (
            f"Some cache writes cost more than their reads save. With {ways}, this log's input costs {saving}; "
            "--write-fixed shows where."
        )

    def _ways_to_write_less(self, groups: Groups) -> dict[str, Edit]:
        rules_of = self.setup.rules_of
        unmarked = Edit(lambda requests: (without_breakpoints(one, rules_of(one)) for one in requests), groups)
        if all(call.prompt.request.time is None for call in self.calls.values()):
            return {"no marks": unmarked, "marks on repeated text alone": Edit(self._placed, groups)}
        return {
            "the shorter lifetime": Edit(lambda requests: map(with_short_lifetime, requests), groups),
            "no marks": unmarked,
            "marks on repeated text alone, for the shorter lifetime": Edit(
                lambda requests: with_breakpoints_placed(requests, rules_of, long=False), groups
            ),
        }


def _requests_of(findings: Iterable[Finding]) -> set[int]:
    return {index for finding in findings for index in finding.losses}
