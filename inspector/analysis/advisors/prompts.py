"""Decides which faults in the prompts are findings, and which of their fixes win tokens back."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.faults import Fault, faults
from inspector.analysis.finding import Conclusion, Finding, least_worth, worth_telling
from inspector.analysis.fixes import Fixes
from inspector.analysis.replayer import Change
from inspector.analysis.sums import NOTABLE
from inspector.diagnosis.cause import Effect, FindingKey
from inspector.logs.request import has_text
from inspector.runtime.wording import count

# Where repeats may be chance, a fix has to win back this share of the loss to show that they are not.
_RECOVERED = 0.25
# Where they cannot be chance, this share is enough to advise the fix.
_RECOVERED_OF_SYSTEMATIC = 0.05
# Each measured fix costs a replay of the whole log.
_MOST_MEASURED = 12
# How often the fixed log is diagnosed again, for what the first faults hid.
_MORE_ROUNDS = 2
# Moving or keeping text cannot bring these about, so in a fixed log they are the user's own faults.
_NEVER_OF_OUR_MAKING = ("unstable_order", "whitespace", "template", "tool_set_changed")
_COPIES = "In one order, {} would only repeat another. If the order is varied to test for position bias, leave it."


@dataclass(slots=True, eq=False)
class _Candidate:
    fault: Fault
    finding: Finding
    fixes: Fixes


def prompt_findings(advisor: Advisor, notable: Set[FindingKey] = frozenset()) -> Conclusion:
    """In a sample, `notable` has the keys of the faults that are worth a finding in the whole log."""
    selector, reports = _FaultSelector(advisor, notable), advisor.history.reports
    compactions: Counter[int] = Counter()
    every = []
    for fault in faults(reports):
        if fault.is_compaction():
            compactions.update(fault.losses())
        else:
            every.append(fault)
    selector.add(every)
    for number in range(1, _MORE_ROUNDS + 1):
        if not selector.find_hidden_faults(number):
            break
    findings = selector.findings()
    covered = {key for finding in findings for key in finding.keys}
    other = next((finding for finding in map(Fault.finding, every) if not finding.keys & covered), None)
    return Conclusion(findings, compactions=compactions, largest_other=other)


class _FaultSelector:
    """Replays the fix of each fault that is large enough, and keeps the faults that deserve a finding."""

    def __init__(self, advisor: Advisor, notable: Set[FindingKey]) -> None:
        self._notable = notable
        self._advisor, self._replayer, self._sizes = advisor, advisor.replayer, advisor.history.application_tokens
        # Those whose fix may be advised, and the findings that have none.
        self._measured: list[_Candidate] = []
        self._unmeasured: list[Finding] = []

    def add(self, found: Sequence[Fault]) -> None:
        for fault in (one for one in found if self._is_worth_telling(one) or not self._notable.isdisjoint(one.keys)):
            finding, fix = fault.finding(), fault.fix()
            requests = fix.requests(self._advisor.history.reports) if fix.steps else []
            is_text = bool(requests) and all(has_text(request.prompt) for request in requests)
            # Changed text has to be tokenized, and by the tokenizer that the rest of the log went through.
            can_fix = is_text and all(map(self._replayer.encoder.can_tokenize, requests))
            if can_fix and len(self._measured) < _MOST_MEASURED:
                self._measured.append(_Candidate(fault, finding, (fix,)))
            elif fault.is_systematic():
                why = "To replay the fix, pass the --model that made this log's token ids."
                self._unmeasured.append(finding.with_note(why) if is_text and not can_fix else finding)

    def find_hidden_faults(self, number: int) -> bool:
        """Diagnoses the fixed log, if the fixes won back notably less than was lost. Returns whether it found more."""
        kept = [c for c in self._measured if c.fault.is_systematic() or self._pays(c)]
        fixes = tuple(fix for candidate in kept for fix in candidate.fixes)
        left = sum(candidate.fault.lost_tokens for candidate in kept) - (self._saving(fixes, ()) if kept else 0)
        if left < NOTABLE / 2 * self._sizes.total():
            return False
        found = False
        for fault in filter(self._is_worth_telling, faults(self._replayer.diagnosed(Change(fixes)))):
            finding, fix = fault.finding(), replace(fault.fix(), round=number)
            owners = [c for c in kept if c.fault.applications & fault.applications]
            owner = next((c for c in owners if c.finding.keys & finding.keys), None)
            if fault.is_compaction() or not owners or any(f.keys & finding.keys for f in self._unmeasured):
                continue
            helps = bool(fix.steps) and self._saving((*fixes, fix), fixes) > 0
            if not owner and finding.cause.kind in _NEVER_OF_OUR_MAKING and (helps or fault.is_systematic()):
                self._add_hidden(_Candidate(fault, replace(finding, is_hidden=True), (fix,)))
            elif helps:
                (owner or owners[0]).fixes += (fix,)
            if helps:
                fixes, found = (*fixes, fix), True
        return found

    def _add_hidden(self, hidden: _Candidate) -> None:
        if hidden.fixes[0].steps:
            self._measured.append(hidden)
        else:
            self._unmeasured.append(hidden.finding)

    def findings(self) -> list[Finding]:
        findings = list(self._unmeasured)
        for candidate in self._measured:
            if self._pays(candidate):
                findings.append(self._with_fix(candidate))
            elif candidate.fault.is_systematic():
                findings.append(self._without_fix(candidate))
        return findings

    def _with_fix(self, candidate: _Candidate) -> Finding:
        applied = self._replayer.applied(candidate.fixes)
        effects = frozenset(step.effect for fix in candidate.fixes for step in fix.steps)
        if any(part.leaves_system_prompt for part in applied):
            effects = effects - {Effect.MOVES} | {Effect.OUT_OF_SYSTEM}
        finding = replace(candidate.finding, effects=effects, change=Change(candidate.fixes))
        if copies := sum(part.copies for part in applied):
            finding = finding.with_note(_COPIES.format(count(copies, "request")))
        return finding

    def _without_fix(self, candidate: _Candidate) -> Finding:
        finding = candidate.finding
        if self._replayer.totals(Change(candidate.fixes)) is None:
            return finding.with_note("We could not replay this: the template or the cache refuses our fixed prompts.")
        return finding.declined().as_advisory()

    def _pays(self, candidate: _Candidate) -> bool:
        least, fixes = self._least(candidate), candidate.fixes
        if self._replayer.totals(Change(fixes)) is None:
            return False
        # One fault can hide the gain from fixing another, so it is also tried with the others fixed.
        neighbours = (c for c in self._measured if c is not candidate and c.fault.applications & fixes[0].applications)
        others = tuple(fix for neighbour in neighbours for fix in neighbour.fixes)
        return self._saving(fixes, ()) >= least or (bool(others) and self._saving((*others, *fixes), others) >= least)

    def _least(self, candidate: _Candidate) -> float:
        """The tokens that its fix must save."""
        fault = candidate.fault
        if fault.is_systematic():
            return _RECOVERED_OF_SYSTEMATIC * fault.lost_tokens
        return max(_RECOVERED * fault.lost_tokens, least_worth(self._size_of(fault), self._sizes.total()))

    def _saving(self, fixes: Fixes, base: Fixes) -> int:
        """On a cache that keeps everything, where the server cannot hide what a fix is worth."""
        ideal = self._replayer.setup.ideal()
        before, after = (
            self._replayer.totals(Change(base, setup=ideal)),
            self._replayer.totals(Change(fixes, setup=ideal)),
        )
        if not (before and after):
            return 0
        # That cache counts in our tokens, and a hosted one in its provider's.
        scale = self._sizes.total() / self._replayer.on(ideal).prompt_tokens
        return round(before.computed * scale) - round(after.computed * scale)

    def _is_worth_telling(self, fault: Fault) -> bool:
        return worth_telling(fault.losses(), self._size_of(fault), self._advisor.history)

    def _size_of(self, fault: Fault) -> int:
        return sum(self._sizes[application] for application in fault.applications)
