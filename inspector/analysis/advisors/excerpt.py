"""Some requests of a long log, with their text and their plan, and what that plan says of the whole log.

What a fix saves on a request is scaled up by the loss that this request had. That may be another fault's, which hid the
fix's own. Each loss of the whole log is so counted once, however many excerpts and fixes there are.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.models import model_switches
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.finding import Finding
from inspector.analysis.plan import plan, subject
from inspector.analysis.replayer import Change
from inspector.analysis.text_losses import series_of
from inspector.predict.replay import Totals

# What a loss is known by, in the whole log and in each excerpt: `series_of` for a prompt's, `subject` for the cache's.
LossName = Hashable


class Excerpt:
    def __init__(self, whole: Advisor, arrivals: Sequence[int], known: set[LossName], note: str) -> None:
        """`known` has the names of the whole log's losses, and `note` goes with each of its fixes."""
        advisor = type(whole)(whole.replayer.excerpt(arrivals))
        self._replayer, history = advisor.replayer, advisor.history
        self.size, self.note = len(history), note
        self._times_longer = whole.history.sums.prompt_tokens / history.sums.prompt_tokens
        self._shares = cache(advisor.replayer.shares)
        # A server's size and router are tried on the whole log.
        of_cache = list(advisor.findings() if advisor.edits_requests else model_switches(advisor.replayer))
        found = prompt_findings(advisor)
        findings = plan(advisor, found.findings, of_cache, finds_hidden=advisor.edits_requests)
        self.found, planned = replace(found, findings=findings), set(map(subject, findings))
        self.superseded = [one for one in of_cache if subject(one) not in planned]
        # By name, the tokens that each request lost.
        self._losses = defaultdict[LossName, Counter[int]](Counter)
        names_by_key = defaultdict[Hashable, set[LossName]](set)
        for report in history.reports:
            for cause, tokens in report.diagnosis.losses:
                if tokens and (name := series_of(report, cause)) in known:
                    self._losses[name][report.index] += tokens
                    names_by_key[cause.finding_key(report.diagnosis.application)].add(name)
        for finding in of_cache:
            if subject(finding) in known and finding.lost_tokens:
                self._losses[subject(finding)] += Counter(finding.losses)
        self.tokens = Counter({name: losses.total() for name, losses in self._losses.items()})
        # The losses that each finding is about. A hidden fault has none.
        self.names: dict[Finding, set[LossName]] = {}
        for finding in findings:
            keys = finding.keys.union(*(one.keys for one in finding.also_mends))
            names = {name for key in keys for name in names_by_key[key]} if finding.keys else {subject(finding)}
            self.names[finding] = set() if finding.is_hidden else names & self.tokens.keys()
        # Those of them that it is a fair sample of.
        self.fair = set[LossName]()

    def tokens_of(self, names: Iterable[LossName]) -> int:
        return sum(map(self.tokens.__getitem__, names))

    def shows(self, finding: Finding) -> bool:
        """Whether it is evidence enough for this finding of its own."""
        if finding.is_hidden:
            # That is of no use without the fault that hides it.
            return bool(self.fair)
        return bool(self.names[finding] & self.fair) if finding.keys or self.names[finding] else True

    def saving(self, finding: Finding, weights: Mapping[LossName, float], *, is_alone: bool = False) -> Totals:
        """Its part of what the fix changes in the whole log. `weights` has the tokens lost there for each lost here."""
        if (delta := finding.delta_alone if is_alone else finding.delta) is None:
            return Totals()
        if not self.fair:
            return delta.scaled(self._times_longer)
        every, steps = set[LossName]().union(*self.names.values()), self.found.steps
        own = self.names[finding] or every
        before = self._replayer.combined(() if is_alone else (step.change for step in steps[: steps.index(finding)]))
        others = self._by_name(every - own, every, before, self._replayer.combined([before, finding.change]))
        weight = sum(weights[name] * self.tokens[name] for name in own & self.fair) / self.tokens_of(own)
        of_own = (delta - Totals.sum(others.values())).scaled(weight)
        return Totals.sum([of_own, *(part.scaled(weights[name]) for name, part in others.items() if name in self.fair)])

    def share_left(self, change: Change) -> float:
        """Of what a change to the server saves here. A prompt's fix can win the same tokens, which count only once."""
        replayer = self._replayer
        if not (made := replayer.combined(step.change for step in self.found.steps if self.shows(step))):
            return 1
        now, alone = replayer.now, replayer.totals(change)
        if not (alone and alone.computed < now.computed):
            return 1
        before, after = replayer.totals(made), replayer.totals(replayer.combined([made, change]))
        if not (before and after):
            return 1
        return min(max(before.computed - after.computed, 0) / (now.computed - alone.computed), 1)

    def _by_name(
        self, wanted: set[LossName], every: set[LossName], before: Change, after: Change
    ) -> dict[LossName, Totals]:
        """What changes on the requests with each loss. A request with several is shared out by their sizes."""
        if not (wanted and (old := self._shares(before)) and (new := self._shares(after))):
            return {}
        lost = sum(map(self._losses.__getitem__, every), Counter[int]())
        changed = {at: new[at] - old[at] for at in lost if new[at] != old[at]}
        return {
            name: Totals.sum(changed[at].scaled(n / lost[at]) for at, n in self._losses[name].items() if at in changed)
            for name in self._losses
            if name in wanted
        }
