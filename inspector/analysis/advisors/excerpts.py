"""The findings in a long log's prompts.

Their losses are counted over the whole log. Naming a fault and replaying its fix need the text, so for that a few
thousand requests are read again. What the fix saves there is scaled up.

Requests in a row come first, as they crowd the cache as the whole log does. They do not show a fault whose requests lie
far apart, so such faults are then studied on their own conversations.
"""

import heapq
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from more_itertools import is_sorted
from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.models import model_switches
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.finding import Conclusion, Finding, worth_telling
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.plan import plan, subject
from inspector.analysis.replayer import Change
from inspector.analysis.text_losses import LossSeries, series_of
from inspector.diagnosis.ledger import EVICTED

# An excerpt has this many requests, or as many as have about this many tokens.
_EXCERPT_REQUESTS, _EXCERPT_TOKENS = 4000, 20_000_000
# With fewer requests, a fault is hard to tell from chance.
_LEAST_EACH = 100
# Each excerpt takes as long as a short log does.
_MOST_EXCERPTS = 6

# Requests in a row show a fault fairly if this share of what it cost there is found again among them alone.
_FOUND_AGAIN = 0.9
_ALONE = "These were replayed without the other traffic, so the saving holds only if the cache keeps them meanwhile."


def from_excerpts(advisor: Advisor) -> Conclusion:
    """The steps of each excerpt's plan stay in their order."""
    history, of_cache = advisor.history, list(advisor.findings())
    every, evicts = history.text_losses.series(history.applications), history.ledger[EVICTED] > 0
    compactions = _losses([series for series in every.values() if series.is_compaction], history)
    faults = {name: series for name, series in every.items() if not series.is_compaction}
    unstudied = [name for name in faults if _is_worth_telling([faults[name]], history)]
    unstudied.sort(key=lambda name: -sum(faults[name].tokens))
    # The findings of the cache whose fix takes the requests' text.
    unfixed = {subject(one): one for one in of_cache} if advisor.edits_requests else {}
    findings, other, taken = list[Finding](), None, set[Hashable]()
    # For each change to the server, the share of its saving that is left once the prompts are fixed.
    left_of = {one.change: 1.0 for one in of_cache if one.change.setup and not advisor.edits_requests}

    def take(excerpt: _Excerpt, underrepresented: set[Hashable], note: str = "") -> None:
        nonlocal other
        new: dict[Finding, Mapping[int, int] | None] = {}
        for finding in excerpt.found.findings:
            if finding.keys and not finding.is_hidden:
                names = excerpt.names_of(finding)
                is_new = names.isdisjoint(taken) and not names <= underrepresented
                if is_new and _is_worth_telling([faults[name] for name in names], history):
                    new[excerpt.with_all_keys(finding, names)] = excerpt.losses_of(finding, names)
                    taken.update(names)
            elif (name := finding.keys or subject(finding)) not in taken:
                whole = unfixed.pop(name, None)
                new[finding] = whole.losses if whole else None
                taken.add(name)
        # A hidden fault is of no use without the one that hides it.
        if not all(finding.is_hidden and not losses for finding, losses in new.items()):
            findings.extend(excerpt.scaled(new, note))
            for change in left_of:
                left_of[change] *= excerpt.share_left(change, new)
        for finding in excerpt.superseded:
            unfixed.pop(subject(finding), None)
        other = other or excerpt.found.largest_other

    far_apart: list[Hashable] = []
    for _ in range(_MOST_EXCERPTS):
        if not unstudied:
            break
        places = _in_a_row(faults[unstudied[0]].pairs(), history)
        excerpt = _Excerpt(advisor, places, faults)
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
        take(_Excerpt(advisor, _related(left, history), faults), set(), _ALONE if evicts else "")
    for name, whole in list(unfixed.items()):
        if name in unfixed:
            losses = ((history.arrival_of(at) or 0, tokens) for at, tokens in whole.losses.items())
            take(_Excerpt(advisor, _in_a_row(losses, history), faults), set(faults))
    # Writes that are never read, and a change of model, leave no trace in the whole log's losses.
    if not taken and (advisor.edits_requests or len(history.model_names) > 1):
        take(_Excerpt(advisor, _in_a_row((), history), faults), set(faults))
    rest = list(unfixed.values()) if advisor.edits_requests else plan(advisor, [], of_cache, finds_hidden=False)
    rest = [replace(one, delta=one.delta and one.delta.scaled(left_of.get(one.change, 1))) for one in rest]
    return Conclusion([*findings, *rest], compactions=compactions, largest_other=other)


class _Excerpt:
    """Some requests of a long log, with their text, and their plan."""

    def __init__(self, whole: Advisor, arrivals: Sequence[int], faults: dict[Hashable, LossSeries]) -> None:
        advisor = type(whole)(whole.replayer.excerpt(arrivals))
        self._history, self._faults, self._whole = advisor.history, faults, whole.history
        self._replayer = advisor.replayer
        # A server's size and router are tried on the whole log.
        of_cache = list(advisor.findings() if advisor.edits_requests else model_switches(advisor.replayer))
        found = prompt_findings(advisor)
        self.found = replace(
            found, findings=plan(advisor, found.findings, of_cache, finds_hidden=advisor.edits_requests)
        )
        planned = set(map(subject, self.found.findings))
        self.superseded = [one for one in of_cache if subject(one) not in planned]
        self._losses = [
            (report.index, cause.finding_key(report.diagnosis.application), name, tokens)
            for report in self._history.reports
            for cause, tokens in report.diagnosis.losses
            if (name := series_of(report, cause)) in faults
        ]
        self.tokens = Counter[Hashable]()
        for _, _, name, tokens in self._losses:
            self.tokens[name] += tokens

    def names_of(self, finding: Finding) -> set[Hashable]:
        keys = finding.keys.union(*(one.keys for one in finding.also_mends))
        return {name for _, key, name, _ in self._losses if key in keys}

    def losses_of(self, finding: Finding, names: set[Hashable]) -> Losses:
        """In the whole log."""
        losses = _losses([self._faults[name] for name in names], self._whole)
        share = finding.lost_tokens / max(sum(map(self.tokens.__getitem__, names)), 1)
        return Losses((index, max(round(n * share), 1)) for index, n in losses.items()) if share < 1 else losses

    def with_all_keys(self, finding: Finding, names: set[Hashable]) -> Finding:
        mechanisms = {mechanism for _, mechanism in finding.keys}
        keys = finding.keys.union(key for name in names for key in self._faults[name].keys if key[1] in mechanisms)
        application = finding.application if len({application for application, _ in keys}) == 1 else None
        return replace(finding, keys=keys, application=application)

    def share_left(self, change: Change, fixed: Iterable[Finding]) -> float:
        """Of what a change to the server saves here. A prompt's fix can win the same tokens, which count only once."""
        replayer = self._replayer
        made = replayer.combined(one.change for one in fixed if one.delta)
        now, alone = replayer.now, replayer.totals(change)
        if not (made and alone and alone.computed < now.computed):
            return 1
        before, after = replayer.totals(made), replayer.totals(replayer.combined([made, change]))
        if not (before and after):
            return 1
        return min(max(before.computed - after.computed, 0) / (now.computed - alone.computed), 1)

    def scaled(self, findings: Mapping[Finding, Mapping[int, int] | None], note: str) -> Iterator[Finding]:
        """Each is given with its losses in the whole log. One that shows only here is scaled as the others are."""
        known = [(one.lost_tokens, sum(losses.values())) for one, losses in findings.items() if losses]
        known = known or [(self._history.sums.prompt_tokens, self._whole.sums.prompt_tokens)]
        here, there = map(sum, zip(*known, strict=True))
        studied = len(self._history)
        for finding, losses in findings.items():
            scale = sum(losses.values()) / finding.lost_tokens if losses else there / here
            whole = replace(
                finding,
                losses=losses or finding.losses,
                scaled_from=studied,
                detail=f"Of the whole log, {studied:,} requests were studied. {finding.detail}".strip(),
                change=Change(),
                delta=finding.delta and finding.delta.scaled(scale),
                delta_alone=finding.delta_alone and finding.delta_alone.scaled(scale),
            )
            yield whole.with_note(note) if finding.delta else whole


def _losses(every: Iterable[LossSeries], history: History) -> Losses:
    pairs = heapq.merge(*(series.pairs() if is_sorted(series.arrivals) else sorted(series.pairs()) for series in every))
    return Losses((history.indexes[arrival], tokens) for arrival, tokens in pairs)


def _is_worth_telling(every: Sequence[LossSeries], history: History) -> bool:
    applications = {application for series in every for application, _ in series.keys}
    size = sum(map(history.application_tokens.__getitem__, applications))
    return worth_telling(_losses(every, history), size, history)


def _length(history: History) -> int:
    return min(_EXCERPT_REQUESTS, _EXCERPT_TOKENS * len(history) // history.sums.prompt_tokens + 1)


def _in_a_row(losses: Iterable[tuple[int, int]], history: History) -> range:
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
