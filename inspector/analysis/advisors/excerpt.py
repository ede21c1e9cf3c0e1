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
# The tokens that were lost in the whole log, for each that was lost in its excerpts.
Weights = Mapping[LossName, float]


class Excerpt:
    def __init__(self, whole: Advisor, arrivals: Sequence[int], known: set[LossName], note: str) -> None:
        """`known` has the names of the whole log's losses, and `note` goes with each of its fixes."""
        advisor = type(whole)(whole.replayer.excerpt(arrivals))
        self._replayer, history = advisor.replayer, advisor.history
        self.size, self.note, self._is_in_a_row = len(history), note, isinstance(arrivals, range)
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
        # With the losses that each is about: its findings, and those whose fix another's makes needless.
        self.names: dict[Finding, set[LossName]] = {}
        for finding in (one for listed in findings for one in (listed, *listed.also_mends)):
            names = {name for key in finding.keys for name in names_by_key[key]} or {subject(finding)}
            self.names[finding] = set() if finding.is_hidden else names & self.tokens.keys()
        # Those of them that it is a fair sample of.
        self.fair = set[LossName]()

    def shows(self, finding: Finding) -> bool:
        """Whether it is evidence enough for this finding of its own."""
        if finding.is_hidden:
            # That is of no use without the fault that hides it.
            return bool(self.fair)
        if finding.keys or self.names[finding]:
            return any(self.names[one] & self.fair for one in (finding, *finding.also_mends))
        return True

    def saving(self, finding: Finding, made: Iterable[Finding], weights: Weights, excerpts: int) -> Totals:
        """Its part of what the fix adds to those `made`, in the whole log. This many `excerpts` have the fix."""
        replayer = self._replayer
        before = replayer.combined(one.change for one in made)
        after = replayer.combined([before, finding.change])
        if not ((old := replayer.totals(before)) and (new := replayer.totals(after))):
            return Totals()
        every = set[LossName]().union(*self.names.values()) if self.fair else set()
        # An option such as a longer lifetime is paid for on every write, also in the hours when nothing is lost.
        if not every or (finding.change.edits and self._is_in_a_row):
            own, weight = set[LossName](), self._times_longer / excerpts
        else:
            own = self.names[finding] or every
            whole = sum(weights[name] * self.tokens[name] for name in own & self.fair)
            weight = whole / sum(map(self.tokens.__getitem__, own))
        parts = self._by_name(every - own, every, before, after)
        rest = (new - old - Totals.sum(parts.values())).scaled(weight)
        return Totals.sum([rest, *(part.scaled(weights[name]) for name, part in parts.items() if name in self.fair)])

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
