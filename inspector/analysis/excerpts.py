"""The findings in a long log's prompts.

Their losses are counted over the whole log. Naming a fault and replaying its fix need the text, so for that a few
thousand requests are read again. What the fix saves there is scaled up.

Requests in a row come first, as they crowd the cache as the whole log does. They do not show a fault whose requests lie
far apart, so such faults are then studied on their own conversations.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from msgspec.structs import astuple, replace

from inspector.analysis.finding import Finding, cost_saved, with_figures, worth_telling
from inspector.analysis.fixes import FixEvaluator, Replayed
from inspector.analysis.losses import Losses
from inspector.analysis.prompt_findings import PromptFindings, prompt_findings
from inspector.analysis.sampling import in_a_row, related
from inspector.analysis.tally import Tally
from inspector.analysis.text_losses import Pattern, TextLosses, pattern_of
from inspector.diagnosis.miss_report import MissReport
from inspector.predict.blocks.replay import Totals

# Each excerpt takes as long as a short log does.
_MOST_EXCERPTS = 6

# Requests in a row show a pattern fairly if this share of what it cost there is found again among them alone.
_FOUND_AGAIN = 0.9
_ALONE = " These were replayed without the other traffic, so the saving holds only if the cache keeps them meanwhile."

# Gives the whole reports of the requests that arrived at these places, and an evaluator for them.
Reread = Callable[[Sequence[int]], tuple[Sequence[MissReport], FixEvaluator]]


def from_excerpts(losses: TextLosses, tally: Tally, length: int, reread: Reread, *, evicts: bool) -> PromptFindings:
    """`length` is an excerpt's, in requests."""
    patterns, total = losses.patterns(tally.applications), len(tally.indexes)
    compactions = _losses([pattern for pattern in patterns.values() if pattern.is_compaction], tally)
    faults = {name: pattern for name, pattern in patterns.items() if not pattern.is_compaction}
    unstudied = [name for name in faults if _is_worth_telling([faults[name]], tally)]
    unstudied.sort(key=lambda name: -sum(faults[name].tokens))
    findings, after, other, taken = list[Finding](), tally.totals, None, set[Hashable]()

    def take(excerpt: _Excerpt, underrepresented: set[Hashable], note: str = "") -> None:
        nonlocal after, other
        new = [(one, excerpt.patterns_of(one)) for one in excerpt.found.findings]
        new = [
            (one, names)
            for one, names in new
            if names.isdisjoint(taken)
            and not names <= underrepresented
            and _is_worth_telling([faults[n] for n in names], tally)
        ]
        taken.update(name for _, names in new for name in names)
        whole = [(one, excerpt.for_whole_log(one, names, note)) for one, names in new]
        findings.extend(scaled for _, scaled in whole)
        after, other = excerpt.with_fixes(after, whole), other or excerpt.found.largest_other

    far_apart: list[Hashable] = []
    for _ in range(_MOST_EXCERPTS):
        if not unstudied:
            break
        places = in_a_row(faults[unstudied[0]], length, total)
        excerpt, there = _Excerpt(*reread(places), faults, tally), {n: _cost_in(places, faults[n]) for n in unstudied}
        underrepresented = {name for name in unstudied if excerpt.tokens[name] < _FOUND_AGAIN * there[name]}
        # Where blocks are evicted, seeing part of a fault among the other traffic beats seeing all of it alone.
        take(excerpt, set() if evicts else underrepresented.union(far_apart))
        # The excerpt is a fair sample of a pattern that is at least half as common there as in the whole log.
        common = {name for name in unstudied if 2 * there[name] * total >= len(places) * sum(faults[name].tokens)}
        common.add(unstudied[0])
        far_apart += [name for name in unstudied if name in common and name in underrepresented]
        unstudied = [name for name in unstudied if name not in common and name not in taken]
    if left := [faults[name] for name in far_apart + unstudied if name not in taken]:
        take(_Excerpt(*reread(related(left, length, losses.previous, tally)), faults, tally), set(), _ALONE * evicts)
    now = tally.totals
    if after is now:
        return PromptFindings(findings, compactions=compactions, largest_other=other)
    saved, money = now.computed - after.computed, cost_saved(now, after)
    return PromptFindings(findings, Replayed(*astuple(after)), saved, {}, compactions, other, money)


class _Excerpt:
    def __init__(
        self, reports: Sequence[MissReport], evaluator: FixEvaluator, faults: dict[Hashable, Pattern], tally: Tally
    ) -> None:
        self.found = prompt_findings(reports, evaluator)
        self._reports, self._evaluator, self._faults, self._tally = reports, evaluator, faults, tally
        self._losses = [
            (report.index, cause.finding_key(report.diagnosis.application), name, tokens)
            for report in reports
            for cause, tokens in report.diagnosis.losses
            if (name := pattern_of(report, cause)) in faults
        ]
        self.tokens = Counter[Hashable]()
        for _, _, name, tokens in self._losses:
            self.tokens[name] += tokens

    def patterns_of(self, finding: Finding) -> set[Hashable]:
        """One that only showed once another was fixed has a share of that one's losses."""
        own = {name for _, finding_key, name, _ in self._losses if finding_key in finding.keys}
        if sum(map(self.tokens.__getitem__, own)) >= finding.lost_tokens:
            return own
        return own | {name for index, _, name, _ in self._losses if index in finding.losses}

    def for_whole_log(self, finding: Finding, names: set[Hashable], note: str) -> Finding:
        patterns = [self._faults[name] for name in names]
        losses = _losses(patterns, self._tally)
        share = finding.lost_tokens / max(sum(map(self.tokens.__getitem__, names)), 1)
        if share < 1:
            losses = Losses((index, max(round(tokens * share), 1)) for index, tokens in losses.items())
        mechanisms = {mechanism for _, mechanism in finding.keys}
        keys = finding.keys.union(
            finding_key for one in patterns for finding_key in one.keys if finding_key[1] in mechanisms
        )
        studied = f"In the {len(self._reports):,} requests that were studied"
        whole = replace(
            finding,
            losses=losses,
            keys=keys,
            application=finding.application if len({application for application, _ in keys}) == 1 else None,
            detail=f"{studied}: {finding.detail[:1].lower()}{finding.detail[1:]}{note * bool(finding.after_fix)}",
            scaled_from=len(self._reports),
        )
        if finding.after_fix is None:
            return whole
        now = self._tally.totals
        return with_figures(whole, now, self._scaled(now, finding.after_fix, whole.lost_tokens / finding.lost_tokens))

    def with_fixes(self, totals: Totals, findings: Sequence[tuple[Finding, Finding]]) -> Totals:
        """Each finding is given as it is here, and as it is in the whole log."""
        fixed = [(here, whole) for here, whole in findings if here.after_fix]
        together = self.found.after_fixes
        if together and len(fixed) == sum(one.after_fix is not None for one in self.found.findings):
            scale = sum(whole.lost_tokens for _, whole in fixed) / sum(here.lost_tokens for here, _ in fixed)
            return self._scaled(totals, together, scale)
        for here, whole in fixed:
            assert here.after_fix
            totals = self._scaled(totals, here.after_fix, whole.lost_tokens / here.lost_tokens)
        return totals

    def _scaled(self, totals: Totals, after: Totals, scale: float) -> Totals:
        """`totals`, changed as a fix changed this excerpt's, times `scale`."""
        before = self._evaluator.replay(())
        assert before
        rows = zip(astuple(totals), astuple(after), astuple(before), strict=False)
        tokens, cached, recomputed, preemptions, cost = (max(own + (new - old) * scale, 0) for own, new, old in rows)
        return Totals(round(tokens), round(min(cached, tokens)), round(recomputed), round(preemptions), cost)


def _losses(patterns: Iterable[Pattern], tally: Tally) -> Losses:
    pairs = heapq.merge(*(_in_order(pattern) for pattern in patterns))
    return Losses((tally.indexes[arrival], tokens) for arrival, tokens in pairs)


def _in_order(pattern: Pattern) -> Iterable[tuple[int, int]]:
    arrivals, pairs = pattern.arrivals, zip(pattern.arrivals, pattern.tokens, strict=True)
    return pairs if all(map(int.__le__, arrivals, arrivals[1:])) else sorted(pairs)


def _is_worth_telling(patterns: Sequence[Pattern], tally: Tally) -> bool:
    applications = {application for pattern in patterns for application, _ in pattern.keys}
    size = sum(map(tally.application_tokens.__getitem__, applications))
    return worth_telling(_losses(patterns, tally), size, tally.totals.prompt_tokens)


def _cost_in(places: range, pattern: Pattern) -> int:
    return sum(tokens for arrival, tokens in zip(pattern.arrivals, pattern.tokens, strict=True) if arrival in places)
