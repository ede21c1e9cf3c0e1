"""The findings in a long log's prompts.

Their losses are counted over the whole log. Naming a fault and replaying its fix need the text, so for that a few
thousand requests are read again. What the fix saves there is scaled up.

Requests in a row come first, as they crowd the cache as the whole log does. They do not show a fault whose requests lie
far apart, so such faults are then studied on their own conversations.
"""

import heapq
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from more_itertools import is_sorted
from msgspec.structs import astuple, replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.finding import Conclusion, Finding, with_figures, worth_telling
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.text_losses import LossSeries, series_of
from inspector.diagnosis.ledger import EVICTED
from inspector.predict.replay import Totals

# An excerpt has this many requests, or as many as have about this many tokens.
_EXCERPT_REQUESTS, _EXCERPT_TOKENS = 4000, 20_000_000
# With fewer requests, a fault is hard to tell from chance.
_LEAST_EACH = 100
# Each excerpt takes as long as a short log does.
_MOST_EXCERPTS = 6

# Requests in a row show a fault fairly if this share of what it cost there is found again among them alone.
_FOUND_AGAIN = 0.9
_ALONE = "These were replayed without the other traffic, so the saving holds only if the cache keeps them meanwhile."


class LogExcerpt:
    """Some requests of a long log, with their text."""

    def __init__(self, whole: Advisor, arrivals: Sequence[int]) -> None:
        self.advisor, self._now = type(whole)(whole.replayer.excerpt(arrivals)), whole.replayer.now

    def scaled(self, finding: Finding, losses: Mapping[int, int], note: str = "") -> Finding:
        """A finding of this excerpt, as it is in the whole log, where it has these losses."""
        studied = len(self.advisor.history)
        whole = replace(finding, losses=losses, scaled_from=studied, detail="")
        whole = whole.with_note(f"Of the whole log, {studied:,} requests were studied. {finding.detail}")
        if finding.after_fix is None:
            return whole
        after = self.scaled_totals(self._now, finding.after_fix, whole.lost_tokens / finding.lost_tokens)
        return with_figures(whole.with_note(note), self._now, after)

    def scaled_totals(self, totals: Totals, after: Totals, scale: float) -> Totals:
        """`totals`, changed as a fix changed this excerpt's, times `scale`."""
        rows = zip(astuple(totals), astuple(after), astuple(self.advisor.replayer.now), strict=True)
        tokens, cached, again, preemptions, *rest = (max(now + (new - old) * scale, 0) for now, new, old in rows)
        return Totals(round(tokens), round(min(cached, tokens)), round(again), round(preemptions), *rest)


def from_excerpts(advisor: Advisor) -> Conclusion:
    history, now = advisor.history, advisor.replayer.now
    every, evicts = history.text_losses.series(history.applications), history.ledger[EVICTED] > 0
    compactions = _losses([series for series in every.values() if series.is_compaction], history)
    faults = {name: series for name, series in every.items() if not series.is_compaction}
    unstudied = [name for name in faults if _is_worth_telling([faults[name]], history)]
    unstudied.sort(key=lambda name: -sum(faults[name].tokens))
    findings, after, other, taken = list[Finding](), now, None, set[Hashable]()

    def take(excerpt: _TextExcerpt, underrepresented: set[Hashable], note: str = "") -> None:
        nonlocal after, other
        named = [(finding, excerpt.names_of(finding)) for finding in excerpt.found.findings]
        new = [
            (finding, names)
            for finding, names in named
            if names.isdisjoint(taken)
            and not names <= underrepresented
            and _is_worth_telling([faults[name] for name in names], history)
        ]
        taken.update(name for _, names in new for name in names)
        pairs = [(finding, excerpt.for_whole_log(finding, names, note)) for finding, names in new]
        findings.extend(whole for _, whole in pairs)
        after, other = excerpt.with_fixes(after, pairs), other or excerpt.found.largest_other

    far_apart: list[Hashable] = []
    for _ in range(_MOST_EXCERPTS):
        if not unstudied:
            break
        places = in_a_row(faults[unstudied[0]].pairs(), history)
        excerpt = _TextExcerpt(advisor, places, faults)
        there = {name: sum(n for arrival, n in faults[name].pairs() if arrival in places) for name in unstudied}
        underrepresented = {name for name in unstudied if excerpt.tokens[name] < _FOUND_AGAIN * there[name]}
        # Where blocks are evicted, seeing part of a fault among the other traffic beats seeing all of it alone.
        take(excerpt, set() if evicts else underrepresented.union(far_apart))
        # The excerpt is a fair sample of a fault that is at least half as common there as in the whole log.
        common = {
            name for name in unstudied if 2 * there[name] * len(history) >= len(places) * sum(faults[name].tokens)
        }
        common.add(unstudied[0])
        far_apart += [name for name in unstudied if name in common and name in underrepresented]
        unstudied = [name for name in unstudied if name not in common and name not in taken]
    if left := [faults[name] for name in far_apart + unstudied if name not in taken]:
        take(_TextExcerpt(advisor, _related(left, history), faults), set(), _ALONE if evicts else "")
    found = Conclusion(findings, compactions=compactions, largest_other=other)
    return found if after is now else replace(found, before_fixes=now, after_fixes=after)


class _TextExcerpt(LogExcerpt):
    def __init__(self, whole: Advisor, arrivals: Sequence[int], faults: dict[Hashable, LossSeries]) -> None:
        super().__init__(whole, arrivals)
        self.found, self._faults, self._whole = prompt_findings(self.advisor), faults, whole.history
        self._losses = [
            (report.index, cause.finding_key(report.diagnosis.application), name, tokens)
            for report in self.advisor.history.reports
            for cause, tokens in report.diagnosis.losses
            if (name := series_of(report, cause)) in faults
        ]
        self.tokens = Counter[Hashable]()
        for _, _, name, tokens in self._losses:
            self.tokens[name] += tokens

    def names_of(self, finding: Finding) -> set[Hashable]:
        """A finding that only showed once another was fixed has a share of that one's losses."""
        names = {name for _, key, name, _ in self._losses if key in finding.keys}
        if sum(map(self.tokens.__getitem__, names)) >= finding.lost_tokens:
            return names
        return names | {name for index, _, name, _ in self._losses if index in finding.losses}

    def for_whole_log(self, finding: Finding, names: set[Hashable], note: str) -> Finding:
        every = [self._faults[name] for name in names]
        losses = _losses(every, self._whole)
        share = finding.lost_tokens / max(sum(map(self.tokens.__getitem__, names)), 1)
        if share < 1:
            losses = Losses((index, max(round(tokens * share), 1)) for index, tokens in losses.items())
        mechanisms = {mechanism for _, mechanism in finding.keys}
        keys = finding.keys.union(key for series in every for key in series.keys if key[1] in mechanisms)
        application = finding.application if len({application for application, _ in keys}) == 1 else None
        return self.scaled(replace(finding, keys=keys, application=application), losses, note)

    def with_fixes(self, totals: Totals, findings: Sequence[tuple[Finding, Finding]]) -> Totals:
        """Each finding is given as it is here, and as it is in the whole log."""
        fixed = [(here, whole) for here, whole in findings if here.after_fix]
        together = self.found.after_fixes
        if together and len(fixed) == sum(finding.after_fix is not None for finding in self.found.findings):
            scale = sum(whole.lost_tokens for _, whole in fixed) / sum(here.lost_tokens for here, _ in fixed)
            return self.scaled_totals(totals, together, scale)
        for here, whole in fixed:
            assert here.after_fix
            totals = self.scaled_totals(totals, here.after_fix, whole.lost_tokens / here.lost_tokens)
        return totals


def _losses(every: Iterable[LossSeries], history: History) -> Losses:
    pairs = heapq.merge(*(series.pairs() if is_sorted(series.arrivals) else sorted(series.pairs()) for series in every))
    return Losses((history.indexes[arrival], tokens) for arrival, tokens in pairs)


def _is_worth_telling(every: Sequence[LossSeries], history: History) -> bool:
    applications = {application for series in every for application, _ in series.keys}
    size = sum(map(history.application_tokens.__getitem__, applications))
    return worth_telling(_losses(every, history), size, history.sums.prompt_tokens)


def _length(history: History) -> int:
    return min(_EXCERPT_REQUESTS, _EXCERPT_TOKENS * len(history) // history.sums.prompt_tokens + 1)


def in_a_row(losses: Iterable[tuple[int, int]], history: History) -> range:
    """From where these places of arrival lost most. It begins a quarter early, as a loss needs what came before it."""
    length = _length(history)
    step, by_part = max(3 * length // 4, 1), Counter({0: 0})
    for arrival, tokens in losses:
        by_part[arrival // step] += tokens
    end = min(max((by_part.most_common(1)[0][0] + 1) * step, length), len(history))
    return range(max(end - length, 0), end)


def _related(every: Sequence[LossSeries], history: History) -> list[int]:
    """Whole conversations that have these losses, with those that they repeat, however far apart they were sent.

    `every` has the dearest series first.
    """
    (firsts, sizes), length = _conversations(history), _length(history)
    each = max(length // len(every), _LEAST_EACH)
    # By conversation, the place of arrival that it is taken from, and how many of its turns are.
    starts, turns = dict[int, int](), Counter[int]()
    for series in every[: length // _LEAST_EACH + 1]:
        room = each
        for arrival, index in zip(series.arrivals, series.relatives, strict=True):
            if room <= 0:
                break
            for at in (history.arrival_of(index), arrival):
                if at is not None and (first := firsts[at]) not in starts:
                    starts[first], turns[first] = first if sizes[first] <= each else at, min(sizes[first], each)
                    room -= turns[first]
    chosen = []
    for at, first in enumerate(firsts):
        if turns.get(first) and at >= starts[first]:
            turns[first] -= 1
            chosen.append(at)
    return chosen


def _conversations(history: History) -> tuple[Sequence[int], Sequence[int]]:
    """By place of arrival: where its conversation began, and the turns of the one that begins there."""
    previous = history.text_losses.previous
    firsts, sizes = array("q", range(len(previous))), array("q", bytes(8 * len(previous)))
    for at, index in enumerate(previous):
        if index >= 0 and (before := history.arrival_of(index)) is not None:
            firsts[at] = firsts[before]
        sizes[firsts[at]] += 1
    return firsts, sizes
