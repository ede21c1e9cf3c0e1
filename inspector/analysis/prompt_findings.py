"""Decides which faults in the prompts are findings, and measures their fixes. `analyze` and the dashboard call it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import replace

from inspector.analysis.faults import Fault, faults
from inspector.analysis.finding import (
    NOTABLE,
    Finding,
    application_sizes,
    cost_saved,
    least_worth,
    with_figures,
    worth_telling,
)
from inspector.analysis.fixes import Fixes, FixEvaluator, Replayed
from inspector.diagnosis.cause import Effect
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request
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


class PromptFindings(Struct, frozen=True):
    findings: list[Finding] = field(default_factory=list)
    # With every advised fix made: the replay, the computed tokens that it saves, and the requests that changed.
    after_fixes: Replayed | None = None
    saved_tokens: int | None = None
    fixed: dict[int, Request] = field(default_factory=dict)
    # By request, what rare trims of a conversation cost.
    compactions: Mapping[int, int] = field(default_factory=dict)
    # The largest loss that is no finding.
    largest_other: Finding | None = None
    saved_cost: float | None = None


@dataclass(slots=True, eq=False)
class _Candidate:
    fault: Fault
    finding: Finding
    fixes: Fixes


def prompt_findings(reports: Sequence[MissReport], evaluator: FixEvaluator) -> PromptFindings:
    selector = _FaultSelector(application_sizes(reports), evaluator)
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
    told = {finding_key for finding in findings for finding_key in finding.keys}
    other = next((finding for finding in map(Fault.finding, every) if not finding.keys & told), None)
    fixes = tuple(fix for candidate in selector.advised for fix in candidate.fixes)
    before, after = (evaluator.replay(()), evaluator.replay(fixes)) if fixes else (None, None)
    if not (before and after):
        return PromptFindings(findings, compactions=compactions, largest_other=other)
    saved, money = before.computed - after.computed, cost_saved(before, after)
    return PromptFindings(findings, after, saved, evaluator.apply(fixes), compactions, other, money)


class _FaultSelector:
    """Replays the fix of each fault that is large enough, and keeps the faults that deserve a finding."""

    def __init__(self, sizes: Counter[int], evaluator: FixEvaluator) -> None:
        self._sizes, self._evaluator = sizes, evaluator
        # Those whose fix may be advised, and the findings that have none.
        self._measured: list[_Candidate] = []
        self._unmeasured: list[Finding] = []
        self.advised: list[_Candidate] = []

    def add(self, found: Sequence[Fault]) -> None:
        for fault in filter(self._is_worth_telling, found):
            finding, fix = fault.finding(), fault.fix()
            if fix.steps and len(self._measured) < _MOST_MEASURED and self._evaluator.can_fix(fix):
                self._measured.append(_Candidate(fault, finding, (fix,)))
            elif fault.is_systematic():
                needs_model = fix.steps and self._evaluator.has_text(fix) and not self._evaluator.can_fix(fix)
                why = "To replay the fix, pass the --model that made this log's token ids." if needs_model else ""
                self._unmeasured.append(finding.with_note(why))

    def find_hidden_faults(self, number: int) -> bool:
        """Diagnoses the fixed log, if the fixes won back notably less than was lost. Returns whether it found more."""
        kept = [c for c in self._measured if c.fault.is_systematic() or self._pays(c)]
        fixes = tuple(fix for candidate in kept for fix in candidate.fixes)
        left = sum(candidate.fault.lost_tokens for candidate in kept) - (self._saving(fixes, ()) if kept else 0)
        if left < NOTABLE / 2 * self._sizes.total():
            return False
        found = False
        for fault in filter(self._is_worth_telling, faults(self._evaluator.diagnose(fixes))):
            finding, fix = fault.finding(), replace(fault.fix(), round=number)
            owners = [c for c in kept if c.fault.applications & fault.applications]
            owner = next((c for c in owners if c.finding.keys & finding.keys), None)
            if fault.is_compaction() or not owners or any(f.keys & finding.keys for f in self._unmeasured):
                continue
            helps = bool(fix.steps) and self._saving((*fixes, fix), fixes) > 0
            if not owner and finding.cause.kind in _NEVER_OF_OUR_MAKING and (helps or fault.is_systematic()):
                self._split_off(_Candidate(fault, finding, (fix,)), owners[0])
            elif helps:
                (owner or owners[0]).fixes += (fix,)
            fixes, found = (*fixes, *[fix] * helps), found or helps
        return found

    def _split_off(self, hidden: _Candidate, owner: _Candidate) -> None:
        """Its tokens were counted for the fault that stood before it."""
        own = owner.finding.losses
        shares = {index: min(tokens, own.get(index, 0)) // 2 for index, tokens in hidden.finding.losses.items()}
        if not any(shares.values()):
            # It met other requests than that fault did, so it has no loss of its own to show. Its fix still helps.
            owner.fixes += hidden.fixes if hidden.fixes[0].steps else ()
            return
        owner.finding = replace(owner.finding, losses={index: own[index] - shares.get(index, 0) for index in own})
        hidden.finding = replace(hidden.finding, losses={index: share for index, share in shares.items() if share})
        if hidden.fixes[0].steps:
            self._measured.append(hidden)
        else:
            self._unmeasured.append(hidden.finding.with_note("It shows once the other faults are fixed."))

    def findings(self) -> list[Finding]:
        findings = list(self._unmeasured)
        for candidate in self._measured:
            if self._pays(candidate):
                findings.append(self._with_figures(candidate))
                self.advised.append(candidate)
            elif candidate.fault.is_systematic():
                findings.append(self._without_fix(candidate))
        return findings

    def _with_figures(self, candidate: _Candidate) -> Finding:
        before, after = self._evaluator.replay(()), self._evaluator.replay(candidate.fixes)
        effects = frozenset(step.effect for fix in candidate.fixes for step in fix.steps)
        assert before and after
        if after.side_effects.leaves_system_prompt:
            effects = effects - {Effect.MOVES} | {Effect.OUT_OF_SYSTEM}
        finding = replace(candidate.finding, effects=effects, fixes=candidate.fixes)
        if copies := after.side_effects.copies:
            finding = finding.with_note(_COPIES.format(count(copies, "request")))
        if self._saving(candidate.fixes, ()) < self._least(candidate):
            finding = finding.with_note("It pays off once the other faults are fixed.")
        elif after.computed >= before.computed:
            saving = self._saving(candidate.fixes, ())
            finding = finding.with_note(
                f"It pays off once the cache keeps these prompts, and then saves {saving:,} tokens."
            )
        if after.also:
            finding = finding.with_note(
                f"The replay also {' and '.join(after.also)}. Without that, the fix saves little."
            )
        return with_figures(finding, before, after)

    def _without_fix(self, candidate: _Candidate) -> Finding:
        finding = candidate.finding
        if self._evaluator.replay(candidate.fixes) is None:
            return finding.with_note("We could not replay this: the template or the cache refuses our fixed prompts.")
        finding = finding.with_note(f'The usual fix is: "{finding.cause.advice}"')
        return finding.with_advice("None is advised: in a replay, the usual one saved next to no tokens.")

    def _pays(self, candidate: _Candidate) -> bool:
        least, own = self._least(candidate), candidate.fixes
        if self._evaluator.replay(own) is None:
            return False
        # One fault can hide the gain from fixing another, so it is also tried with the others fixed.
        neighbours = (c for c in self._measured if c is not candidate and c.fault.applications & own[0].applications)
        others = tuple(fix for neighbour in neighbours for fix in neighbour.fixes)
        return self._saving(own, ()) >= least or (bool(others) and self._saving((*others, *own), others) >= least)

    def _least(self, candidate: _Candidate) -> float:
        """The tokens that its fix must save."""
        fault = candidate.fault
        if fault.is_systematic():
            return _RECOVERED_OF_SYSTEMATIC * fault.lost_tokens
        return max(_RECOVERED * fault.lost_tokens, least_worth(self._size_of(fault), self._sizes.total()))

    def _saving(self, fixes: Fixes, base: Fixes) -> int:
        before, after = self._evaluator.replay(base), self._evaluator.replay(fixes)
        return before.least_computed - after.least_computed if before and after else 0

    def _is_worth_telling(self, fault: Fault) -> bool:
        return worth_telling(fault.losses(), self._size_of(fault), self._sizes.total())

    def _size_of(self, fault: Fault) -> int:
        return sum(self._sizes[application] for application in fault.applications)
