"""The findings of a long log.

Its losses are counted over the whole log. Naming a fault and replaying its fix need the text, so for that a sample is
read again. The sample gets its plan as a short log does, from replays in which each request counts with its weight.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from more_itertools import is_sorted
from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.models import model_switches
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.advisors.sampling import Sample, choose_sample
from inspector.analysis.finding import Conclusion, Finding, worth_telling
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.plan import LEAST_GAIN, plan, subject
from inspector.analysis.replayer import Change
from inspector.analysis.sums import NOTABLE
from inspector.analysis.text_losses import LossSeries, series_of
from inspector.diagnosis.causes.usage import MODEL
from inspector.predict.replay import Totals

# With more than this share of its requests replayed so, a saving may be far too high.
_MANY_UNCROWDED = 0.25
_UNCROWDED = (
    "These were replayed with only part of the traffic between them, so the saving holds only if the cache keeps them "
    "meanwhile."
)


def long_log_findings(advisor: Advisor) -> Conclusion:
    history, of_cache = advisor.history, list(advisor.findings())
    every = history.text_losses.series(history.applications)
    compactions = _losses([series for series in every.values() if series.is_compaction], history)
    faults = {name: series for name, series in every.items() if not series.is_compaction}
    notable = [series for series in faults.values() if _is_worth_telling([series], history)]
    # A server's size and router are tried on the whole log. The other fixes take the requests' text.
    of_requests = {subject(one): one for one in of_cache if advisor.edits_requests or one.cause is MODEL}
    of_server = [one for one in of_cache if subject(one) not in of_requests]
    of_server = plan(advisor, [], of_server, takes_hidden=None) if of_server else []
    # A hosted cache's writes that are never read leave no trace in the whole log's losses.
    if not (notable or of_requests or advisor.edits_requests):
        return Conclusion(of_server, compactions=compactions)
    study = _Study(advisor, faults, notable, of_requests)
    findings = list(study.findings(of_server))
    return Conclusion(findings, compactions=compactions, largest_other=study.largest_other)


class _Study:
    """The findings of a log's sample, with savings that are estimates for the whole log."""

    def __init__(
        self,
        whole: Advisor,
        faults: Mapping[Hashable, LossSeries],
        notable: Sequence[LossSeries],
        of_requests: Mapping[Hashable, Finding],
    ) -> None:
        self._whole, self._history, self._faults, self._of_requests = whole, whole.history, faults, of_requests
        self._sample = _sample_for(notable, of_requests.values(), whole.history)
        unweighted = whole.replayer.sample(self._sample.arrivals)
        whole.history.sample = unweighted.history
        # By the key of a loss in the sample, the names of the whole log's series that it is part of.
        self._names = defaultdict[Hashable, set[Hashable]](set)
        for report in unweighted.history.reports:
            for cause, tokens in report.diagnosis.losses:
                if tokens and (name := series_of(report, cause)) in faults:
                    self._names[cause.finding_key(report.diagnosis.application)].add(name)
        found = prompt_findings(type(whole)(unweighted), frozenset().union(*(series.keys for series in notable)))
        self._replayer = unweighted.weighted(self._sample.weights, whole.history)
        self._of_prompts = [finding for finding in found.findings if self._matters(finding, found.findings)]
        self.largest_other = found.largest_other

    def findings(self, of_server: Sequence[Finding]) -> Iterator[Finding]:
        """`of_server` were planned on the whole log. Their steps take their places among the sample's."""
        advisor, steps = type(self._whole)(self._replayer), {subject(one): one for one in of_server if one.delta}
        of_cache = list(advisor.findings() if advisor.edits_requests else model_switches(self._replayer))
        takes_hidden = self._is_notable if advisor.edits_requests else None
        planned = plan(advisor, self._of_prompts, [*of_cache, *steps.values()], takes_hidden)
        made = Change()
        for finding in planned:
            if finding.keys or subject(finding) not in steps:
                yield self._of_whole_log(finding)
            elif finding.delta:
                yield from self._server_step(steps.pop(subject(finding)), made)
            made = self._replayer.combined([made, finding.change]) if finding.delta else made
        # The sample may not show what the whole log does.
        for finding in steps.values():
            yield from self._server_step(finding, made)
            made = self._replayer.combined([made, finding.change])
        told = set(map(subject, (*of_cache, *planned)))
        yield from (finding for name, finding in self._of_requests.items() if name not in told)
        yield from (finding for finding in of_server if not finding.delta)

    def _of_whole_log(self, finding: Finding) -> Finding:
        """With the whole log's losses. Its fix is left out, as that changes only the sample's requests."""
        counted = self._sample.weights.keys() & finding.losses.keys()
        if finding.delta and len(counted & self._sample.uncrowded) > _MANY_UNCROWDED * len(counted):
            finding = finding.with_note(_UNCROWDED)
        if series := self._series(finding):
            mechanisms = {mechanism for _, mechanism in finding.keys}
            keys = finding.keys.union(key for one in series for key in one.keys if key[1] in mechanisms)
            application = finding.application if len({application for application, _ in keys}) == 1 else None
            finding = replace(finding, keys=keys, application=application, losses=_losses(series, self._history))
        elif not finding.keys and (whole := self._of_requests.get(subject(finding))):
            finding = replace(finding, losses=whole.losses, is_hidden=False)
        size = len(self._sample.arrivals)
        return replace(
            finding,
            also_mends=tuple(map(self._of_whole_log, finding.also_mends)),
            change=Change(),
            scaled_from=size,
            detail=finding.detail and f"In a sample of {size:,} requests: {finding.detail}",
        )

    def _server_step(self, finding: Finding, made: Change) -> Iterator[Finding]:
        """It may win the same tokens as the fixes that are `made` before it, or more with them."""
        alone, after = self._delta(finding.change, replace(made, fixes=(), edits=())), self._delta(finding.change, made)
        if (made.fixes or made.edits) and finding.delta and alone and after:
            # The whole log shows by how much the sample is off, for as much of the saving as the fixes leave.
            left = min(max(after.computed / alone.computed, 0), 1) if alone.computed < 0 else 1
            delta = after + (finding.delta - alone).scaled(left)
            finding = replace(finding, delta=delta, scaled_from=len(self._sample.arrivals))
        # As in a short log, it is no finding if those fixes leave it nothing to win.
        if finding.delta and -finding.delta.share_of(self._whole.replayer.now) >= LEAST_GAIN:
            yield finding

    def _delta(self, change: Change, made: Change) -> Totals | None:
        replayer = self._replayer
        before, after = replayer.totals(made), replayer.totals(replayer.combined([made, change]))
        return after - before if before and after else None

    def _matters(self, finding: Finding, every: Sequence[Finding]) -> bool:
        """A fault may cost little on its own account, and much once the one that mostly hides it is fixed."""
        if finding.is_hidden or _is_worth_telling(self._series(finding), self._history):
            return True
        others = self._replayer.combined(other.change for other in every if other is not finding)
        delta = self._delta(finding.change, others)
        return delta is not None and -delta.computed >= NOTABLE * self._history.sums.prompt_tokens

    def _is_notable(self, finding: Finding) -> bool:
        """By its losses' weights. The requests that only fill the cache miss for want of their own sources."""
        weights, sizes = self._sample.weights, self._history.application_tokens
        losses = {index: round(tokens * weights[index]) for index, tokens in finding.losses.items() if index in weights}
        applications = {self._history.application_of(index) or 0 for index in losses}
        return bool(losses) and worth_telling(losses, sum(map(sizes.__getitem__, applications)), self._history)

    def _series(self, finding: Finding) -> list[LossSeries]:
        """Of the whole log. A hidden fault has none."""
        names = () if finding.is_hidden else {name for key in finding.keys for name in self._names[key]}
        return [self._faults[name] for name in names]


def _sample_for(of_prompts: Iterable[LossSeries], of_cache: Iterable[Finding], history: History) -> Sample:
    faults: list[tuple[int, Iterable[tuple[int, int]]]] = [(sum(one.tokens), one.pairs()) for one in of_prompts]
    for finding in of_cache:
        pairs = ((history.arrival_of(index) or 0, tokens) for index, tokens in finding.losses.items())
        faults.append((finding.lost_tokens, pairs))
    return choose_sample([pairs for _, pairs in sorted(faults, key=lambda fault: -fault[0])], history)


def _is_worth_telling(every: Sequence[LossSeries], history: History) -> bool:
    applications = {application for series in every for application, _ in series.keys}
    size = sum(map(history.application_tokens.__getitem__, applications))
    return bool(every) and worth_telling(_losses(every, history), size, history)


def _losses(every: Iterable[LossSeries], history: History) -> Losses:
    pairs = heapq.merge(*(series.pairs() if is_sorted(series.arrivals) else sorted(series.pairs()) for series in every))
    return Losses((history.indexes[arrival], tokens) for arrival, tokens in pairs)
