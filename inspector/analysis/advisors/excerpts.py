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
from inspector.analysis.advisors.excerpt import Excerpt, LossName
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
    return Conclusion([*study.scaled(), *study.rest()], compactions=study.compactions, largest_other=other)


class _Study:
    def __init__(self, advisor: Advisor) -> None:
        self._advisor, self._history, self._of_cache = advisor, advisor.history, list(advisor.findings())
        every = self._history.text_losses.series(self._history.applications)
        self.compactions = _losses([series for series in every.values() if series.is_compaction], self._history)
        self._faults = {name: series for name, series in every.items() if not series.is_compaction}
        # The findings of the cache whose fix takes the requests' text, and those that no excerpt has shown yet.
        self._of_requests = {subject(one): one for one in self._of_cache} if advisor.edits_requests else {}
        self._unfixed = self._of_requests.copy()
        self.excerpts: list[Excerpt] = []
        # The tokens that were lost in the excerpts that show that loss fairly.
        self._studied = Counter[LossName]()

    def study_prompts(self) -> None:
        history, faults, evicts = self._history, self._faults, self._history.ledger[EVICTED] > 0
        unstudied = [name for name in faults if self._is_worth_telling({name})]
        unstudied.sort(key=lambda name: -sum(faults[name].tokens))
        far_apart: list[LossName] = []
        while unstudied and len(self.excerpts) < _MOST_EXCERPTS:
            excerpt = self._excerpt(places := in_a_row(faults[unstudied[0]].pairs(), history))
            there = {name: sum(n for arrival, n in faults[name].pairs() if arrival in places) for name in faults}
            underrepresented = {name for name in faults if excerpt.tokens[name] < _FOUND_AGAIN * there[name]}
            # Where blocks are evicted, seeing part of a fault among the other traffic beats seeing all of it alone.
            self._take(excerpt, set() if evicts else underrepresented.union(far_apart))
            # The excerpt is a fair sample of a fault that is at least half as common there as in the whole log.
            common = {
                name for name in unstudied if 2 * there[name] * len(history) >= len(places) * sum(faults[name].tokens)
            }
            common.add(unstudied[0])
            far_apart += [name for name in unstudied if name in common and name in underrepresented]
            unstudied = [name for name in unstudied if name not in common and name not in self._studied]
        if left := [faults[name] for name in far_apart + unstudied if name not in self._studied]:
            self._take(self._excerpt(related(left, history), _ALONE if evicts else ""), set(self._studied))

    def study_cache(self) -> None:
        history = self._history
        for name, whole in self._of_requests.items():
            if name in self._unfixed:
                losses = ((history.arrival_of(at) or 0, tokens) for at, tokens in whole.losses.items())
                self._take(self._excerpt(in_a_row(losses, history)), set(self._faults))
        # Writes that are never read, and a change of model, leave no trace in the whole log's losses.
        has_findings = any(excerpt.names for excerpt in self.excerpts)
        if not has_findings and (self._advisor.edits_requests or len(history.model_names) > 1):
            self._take(self._excerpt(in_a_row((), history)), set(self._faults))

    def scaled(self) -> list[Finding]:
        """One finding for each fault, however many excerpts have it."""
        weights = {name: sum(self._losses_of({name}).values()) / tokens for name, tokens in self._studied.items()}
        every = [_Sighting(excerpt, finding) for excerpt in self.excerpts for finding in excerpt.names]
        found, least = dict[_Sighting, Finding](), NOTABLE * self._history.sums.prompt_tokens
        for sightings in _by_fault(every):
            shown = [one for one in sightings if one.excerpt.shows(one.finding)]
            # A fault may cost little on its own account, and much once the one that mostly hides it is fixed.
            if told := shown or [one for one in sightings if one.excerpt.fair and one.finding.delta]:
                best = max(told, key=lambda one: (one.finding.delta is not None, not one.finding.is_hidden))
                finding = self._merged(best, sightings, weights)
                if shown or (finding.saved_tokens or 0) >= least:
                    found[best] = finding
        return [found[one] for one in every if one in found]

    def rest(self) -> list[Finding]:
        """The findings of the cache that needed no excerpt, or that none has shown."""
        if self._advisor.edits_requests:
            return list(self._unfixed.values())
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
        for finding in (*filter(excerpt.shows, excerpt.names), *excerpt.superseded):
            self._unfixed.pop(subject(finding), None)

    def _merged(self, best: _Sighting, sightings: Sequence[_Sighting], weights: Mapping[LossName, float]) -> Finding:
        """In the words of `best`, with the whole log's losses and saving."""
        (excerpt, finding), names = best, set[LossName]().union(*(one.names for one in sightings))
        losses = self._losses_of(names) if names else finding.losses
        # The rest is of faults that its fix also mends.
        if best.names and (share := finding.lost_tokens / excerpt.tokens_of(best.names)) < 1 and finding.keys:
            losses = Losses((index, max(round(n * share), 1)) for index, n in losses.items())
        elif not names and (whole := self._of_requests.get(subject(finding))):
            losses = whole.losses
        # An excerpt that has no loss to scale by stands for the whole log by itself.
        counted = [one for one in sightings if one.excerpt.fair] if excerpt.fair else [best]
        delta, alone = (
            Totals.sum(one.excerpt.saving(one.finding, weights, is_alone=is_alone) for one in counted)
            for is_alone in (False, True)
        )
        merged = replace(
            self._with_all_keys(finding, names) if finding.keys else finding,
            losses=losses,
            is_hidden=finding.is_hidden and not names,
            scaled_from=excerpt.size,
            detail=f"Of the whole log, {excerpt.size:,} requests were studied. {finding.detail}".strip(),
            change=Change(),
            delta=finding.delta and delta,
            delta_alone=finding.delta_alone and alone,
        )
        return merged.with_note(excerpt.note) if finding.delta else merged

    def _with_all_keys(self, finding: Finding, names: set[LossName]) -> Finding:
        mechanisms = {mechanism for _, mechanism in finding.keys}
        keys = finding.keys.union(key for name in names for key in self._faults[name].keys if key[1] in mechanisms)
        application = finding.application if len({application for application, _ in keys}) == 1 else None
        return replace(finding, keys=keys, application=application)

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


def _losses(every: Iterable[LossSeries], history: History) -> Losses:
    pairs = heapq.merge(*(series.pairs() if is_sorted(series.arrivals) else sorted(series.pairs()) for series in every))
    return Losses((history.indexes[arrival], tokens) for arrival, tokens in pairs)
