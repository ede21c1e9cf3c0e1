"""The findings in a long log's prompts.

Their losses are counted over the whole log. Naming a fault and replaying its fix need the text, so for that a few
thousand requests are read again.

Requests in a row come first, as they crowd the cache as the whole log does. They do not show a fault whose requests lie
far apart, so such faults are then studied on their own conversations.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from more_itertools import is_sorted
from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.excerpt import Excerpt, LossName, Weights
from inspector.analysis.advisors.excerpt_places import in_a_row, related
from inspector.analysis.finding import Conclusion, Finding, worth_telling
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.plan import LEAST_GAIN, plan, subject
from inspector.analysis.replayer import Change
from inspector.analysis.sums import NOTABLE
from inspector.analysis.text_losses import LossSeries
from inspector.diagnosis.ledger import EVICTED
from inspector.predict.replay import Totals

# Each excerpt takes as long as a short log does.
_MOST_EXCERPTS = 6
# Requests in a row show a fault fairly if this share of what it cost there is found again among them alone.
_FOUND_AGAIN = 0.9
_ALONE = "These were replayed without the other traffic, so the saving holds only if the cache keeps them meanwhile."


class _Sighting(NamedTuple):
    excerpt: Excerpt
    finding: Finding

    @property
    def names(self) -> set[LossName]:
        return self.excerpt.names[self.finding]


def from_excerpts(advisor: Advisor) -> Conclusion:
    """The steps of each excerpt's plan stay in their order."""
    study = _Study(advisor)
    study.study_prompts()
    study.study_cache()
    other = next(filter(None, (excerpt.found.largest_other for excerpt in study.excerpts)), None)
    scaled = study.scaled()
    return Conclusion([*scaled, *study.rest(scaled)], compactions=study.compactions, largest_other=other)


class _Study:
    def __init__(self, advisor: Advisor) -> None:
        self._advisor, self._history, self._of_cache = advisor, advisor.history, list(advisor.findings())
        every = self._history.text_losses.series(self._history.applications)
        self.compactions = _losses([series for series in every.values() if series.is_compaction], self._history)
        self._faults = {name: series for name, series in every.items() if not series.is_compaction}
        # The findings of the cache whose fix takes the requests' text, and those that no excerpt has shown yet.
        self._of_requests = {subject(one): one for one in self._of_cache} if advisor.edits_requests else {}
        self._unfixed = self._of_requests.copy()
        self.excerpts, self._far_apart = list[Excerpt](), list[LossName]()
        self._evicts = self._history.ledger[EVICTED] > 0
        # The tokens that were lost in the excerpts that show that loss fairly.
        self._studied = Counter[LossName]()

    def study_prompts(self) -> None:
        history, faults = self._history, self._faults
        unstudied = [name for name in faults if self._is_worth_telling({name})]
        unstudied.sort(key=lambda name: -sum(faults[name].tokens))
        while unstudied and len(self.excerpts) < _MOST_EXCERPTS:
            common, underrepresented = self._study_in_a_row(faults[unstudied[0]].pairs())
            common.add(unstudied[0])
            self._far_apart += [name for name in unstudied if name in common and name in underrepresented]
            unstudied = [name for name in unstudied if name not in common and name not in self._studied]
        if left := [faults[name] for name in self._far_apart + unstudied if name not in self._studied]:
            self._take(self._excerpt(related(left, history), _ALONE if self._evicts else ""), set(self._studied))

    def study_cache(self) -> None:
        history = self._history
        for name, whole in self._of_requests.items():
            if name in self._unfixed:
                self._study_in_a_row((history.arrival_of(at) or 0, tokens) for at, tokens in whole.losses.items())
        # Writes that are never read, and a change of model, leave no trace in the whole log's losses.
        has_findings = any(excerpt.names for excerpt in self.excerpts)
        if not has_findings and (self._advisor.edits_requests or len(history.model_names) > 1):
            self._study_in_a_row(())

    def _study_in_a_row(self, losses: Iterable[tuple[int, int]]) -> tuple[set[LossName], set[LossName]]:
        """Returns the faults that are at least half as common there as in the log, and those that it shows in part."""
        history, faults = self._history, self._faults
        excerpt = self._excerpt(places := in_a_row(losses, history))
        there = {name: sum(n for arrival, n in faults[name].pairs() if arrival in places) for name in faults}
        underrepresented = {name for name in faults if excerpt.tokens[name] < _FOUND_AGAIN * there[name]}
        # Where blocks are evicted, seeing part of a fault among the other traffic beats seeing all of it alone.
        self._take(excerpt, set() if self._evicts else underrepresented.union(self._far_apart))
        common = {name for name in faults if 2 * there[name] * len(history) >= len(places) * sum(faults[name].tokens)}
        return common, underrepresented

    def scaled(self) -> list[Finding]:
        """One finding for each fault, however many excerpts have it. All excerpts make the fixes in this order."""
        weights = {name: sum(self._losses_of({name}).values()) / tokens for name, tokens in self._studied.items()}
        every = [_Sighting(excerpt, finding) for excerpt in self.excerpts for finding in excerpt.names]
        faults = {best: sightings for sightings in _by_fault(every) if (best := _best(sightings))}
        found, made, least = list[Finding](), list[_Sighting](), NOTABLE * self._history.sums.prompt_tokens
        told = {one.finding for sightings in faults.values() for one in sightings}
        for best in filter(faults.__contains__, every):
            (excerpt, seen), sightings = best, faults[best]
            # An excerpt that has no loss to scale by stands for the whole log by itself.
            fixed = [one for one in sightings if one.excerpt.fair and one.finding.change] if excerpt.fair else [best]
            mended = (_Sighting(excerpt, one) for one in seen.also_mends if one not in told)
            finding = replace(
                self._with_whole_losses(best, sightings),
                also_mends=tuple(self._with_whole_losses(one, [one]) for one in mended),
                delta=seen.delta and _saving(fixed, made, weights),
                delta_alone=seen.delta_alone and _saving(fixed, (), weights),
            )
            if not excerpt.shows(seen) and (finding.saved_tokens or 0) < least:
                continue
            # An option may pay where the fault is at its worst, and not over the whole log.
            if seen.change.edits and self._gain(seen) > 0 and (gain := self._gain(finding)) < LEAST_GAIN:
                told_as = self._advisor.declined(replace(finding, delta=None), -gain)
            else:
                told_as = finding.with_note(excerpt.note) if finding.delta else finding
                made += fixed if finding.delta else ()
            found += [replace(told_as, change=Change())] if told_as else []
        return found

    def rest(self, scaled: Sequence[Finding]) -> list[Finding]:
        """The findings of the cache that needed no excerpt, or that none has shown."""
        if self._advisor.edits_requests:
            told = set(map(subject, scaled))
            return [finding for name, finding in self._unfixed.items() if name not in told]
        findings = []
        for finding in plan(self._advisor, [], self._of_cache, finds_hidden=False):
            delta = finding.delta
            for excerpt in self.excerpts:
                delta = delta and delta.scaled(excerpt.share_left(finding.change))
            # As in a short log, it is no finding if the prompts' fixes leave it nothing to win.
            if delta is None or delta == finding.delta or -delta.share_of(self._advisor.replayer.now) >= LEAST_GAIN:
                findings.append(replace(finding, delta=delta))
        return findings

    def _excerpt(self, arrivals: Sequence[int], note: str = "") -> Excerpt:
        return Excerpt(self._advisor, arrivals, {*self._faults, *self._of_requests}, note)

    def _take(self, excerpt: Excerpt, underrepresented: set[LossName]) -> None:
        for finding, names in excerpt.names.items():
            if not names <= underrepresented and (not finding.keys or self._is_worth_telling(names)):
                excerpt.fair |= names
        self._studied.update({name: excerpt.tokens[name] for name in excerpt.fair})
        self.excerpts.append(excerpt)
        # A hidden fault's own losses are elsewhere, and need an excerpt too.
        shown = (one for one in excerpt.names if excerpt.shows(one) and not one.is_hidden)
        for finding in (*shown, *excerpt.superseded):
            self._unfixed.pop(subject(finding), None)

    def _gain(self, finding: Finding) -> float:
        """The share of the bill that a step saves, alone or in its plan, whichever is more. 0 if it is no step."""
        deltas = filter(None, (finding.delta, finding.delta_alone)) if finding.delta else ()
        return max((-delta.share_of(self._advisor.replayer.now) for delta in deltas), default=0)

    def _with_whole_losses(self, best: _Sighting, sightings: Sequence[_Sighting]) -> Finding:
        (excerpt, finding), names = best, set[LossName]().union(*(one.names for one in sightings))
        if finding.keys:
            mechanisms = {mechanism for _, mechanism in finding.keys}
            keys = finding.keys.union(key for name in names for key in self._faults[name].keys if key[1] in mechanisms)
            application = finding.application if len({application for application, _ in keys}) == 1 else None
            finding = replace(finding, keys=keys, application=application)
        elif subject(finding) in self._of_requests:
            names = {subject(finding)}
        return replace(
            finding,
            losses=self._losses_of(names) if names else finding.losses,
            is_hidden=finding.is_hidden and not names,
            scaled_from=excerpt.size,
            detail=f"Of the whole log, {excerpt.size:,} requests were studied. {finding.detail}".strip(),
        )

    def _losses_of(self, names: set[LossName]) -> Mapping[int, int]:
        """In the whole log."""
        if (whole := self._of_requests.get(next(iter(names)))) is not None:
            return whole.losses
        return _losses([self._faults[name] for name in names], self._history)

    def _is_worth_telling(self, names: set[LossName]) -> bool:
        applications = {application for name in names for application, _ in self._faults[name].keys}
        size = sum(map(self._history.application_tokens.__getitem__, applications))
        return worth_telling(self._losses_of(names), size, self._history)


def _by_fault(every: Iterable[_Sighting]) -> Iterable[list[_Sighting]]:
    """Those that share a loss or a key are of one fault."""
    groups: dict[frozenset[Hashable], list[_Sighting]] = {}
    for sighting in every:
        marks = frozenset({*sighting.names, *(sighting.finding.keys or [subject(sighting.finding)])})
        met = [known for known in groups if known & marks]
        earlier = [one for known in met for one in groups.pop(known)]
        groups[marks.union(*met)] = [*earlier, sighting]
    return groups.values()


def _best(sightings: Sequence[_Sighting]) -> _Sighting | None:
    """The one whose words the finding takes. None if it is no finding."""
    listed = [one for one in sightings if one.finding in one.excerpt.found.findings]
    shown = [one for one in listed if one.excerpt.shows(one.finding)]
    # A fault may cost little on its own account, and much once the one that mostly hides it is fixed.
    told = shown or [one for one in listed if one.excerpt.fair and one.finding.delta]
    return max(told, key=lambda one: (one.finding.delta is not None, not one.finding.is_hidden), default=None)


def _saving(fixed: Sequence[_Sighting], made: Sequence[_Sighting], weights: Weights) -> Totals:
    parts, excerpts = [], len({one.excerpt for one in fixed})
    for at, (excerpt, finding) in enumerate(fixed):
        before = (one.finding for one in (*made, *fixed[:at]) if one.excerpt is excerpt)
        parts.append(excerpt.saving(finding, before, weights, excerpts))
    return Totals.sum(parts)


def _losses(every: Iterable[LossSeries], history: History) -> Losses:
    pairs = heapq.merge(*(series.pairs() if is_sorted(series.arrivals) else sorted(series.pairs()) for series in every))
    return Losses((history.indexes[arrival], tokens) for arrival, tokens in pairs)
