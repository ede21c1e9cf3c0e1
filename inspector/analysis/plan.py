"""Turns findings into a plan: steps that each have their own saving, given the steps before them.

Faults hide each other, and one fix can make another needless. So the log is analyzed again with the fixes made, and
all the fixes that turn up are then tried together.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.finding import Example, Finding
from inspector.analysis.replayer import Change, Replayer, changed_fields, rebased
from inspector.analysis.sums import NOTABLE
from inspector.predict.replay import Totals

# Three faults deep is a prompt that changes, with no breakpoint, and with pauses that outlast an entry.
_MOST_ROUNDS = 3
# A step has to save this share of the bill. Less is within the error of our token counts.
LEAST_GAIN = 0.001
# A step that wins back less than this share of its loss is waiting for another.
_LITTLE = 0.1


def plan(
    advisor: Advisor,
    of_prompts: Sequence[Finding],
    of_cache: Sequence[Finding],
    takes_hidden: Callable[[Finding], bool] | None = lambda _: True,
) -> list[Finding]:
    """The steps in their order, and then the findings whose fix is none.

    `takes_hidden` chooses among the cache's findings that show once fixes are made. With None, they are not looked for.
    """
    replayer, superseded = advisor.replayer, list[Finding]()
    if takes_hidden:
        of_cache, superseded = _with_hidden(advisor, of_prompts, of_cache, takes_hidden)
    planner, findings = _Planner(replayer), [*of_prompts, *of_cache]
    # A fix of the cache that does as well as the prompts' fixes may take their place.
    enough = planner.gain([], [finding for finding in of_prompts if finding.change]) - LEAST_GAIN
    findings += (one for one in superseded if one.change and planner.gain([], [one]) >= enough > 0)
    candidates = [finding for finding in findings if finding.change and replayer.totals(finding.change)]
    rivals = planner.rivals(candidates)
    steps = planner.needed([finding for finding in candidates if finding not in rivals])
    rest = []
    for finding in (finding for finding in findings if finding not in steps):
        if finding not in candidates:
            rest.append(replace(finding, change=Change()))
        elif finding in rivals:
            note = "Its fix sets the same option as a step of the plan, so its saving is not added to theirs."
            rest.append(planner.tried_alone(finding).with_note(note))
        elif planner.gain([], [finding]) < LEAST_GAIN:
            rest += filter(None, [advisor.declined(planner.tried_alone(finding), -planner.gain(steps, [finding]))])
        elif finding.keys:
            # Another step mends it. That step takes over its keys, so that its requests still have their cause.
            at = max(range(len(steps)), key=lambda at: len(steps[at].losses.keys() & finding.losses.keys()))
            step = steps[at].with_note(f'Its fix also ends this: "{finding.cause.title}".')
            steps[at] = replace(step, also_mends=(*step.also_mends, finding))
    return [*planner.in_order([*steps, *advisor.last_steps(steps)]), *rest]


def _with_hidden(
    advisor: Advisor, of_prompts: Sequence[Finding], of_cache: Sequence[Finding], takes: Callable[[Finding], bool]
) -> tuple[list[Finding], list[Finding]]:
    """The cache's findings as they are once the fixes before them are made, and those that the prompts' fixes end."""
    replayer, found, superseded = advisor.replayer, {subject(one): one for one in of_cache}, list[Finding]()
    text = replayer.combined(finding.change for finding in of_prompts)
    if text and (any(finding.change for finding in of_cache) or _leaves_notable_loss(replayer, text)):
        later = {subject(one): one for one in filter(takes, _findings_after(advisor, text))}
        superseded = [one for name, one in found.items() if name not in later]
        for name, one in later.items():
            if (first := found.get(name)) and first.change:
                later[name] = replace(first.with_advice(one.cause.advice), change=one.change, detail=one.detail)
            elif first:
                later[name] = replace(first, cause=one.cause, change=one.change)
        found = later
    tried = text
    for _ in range(_MOST_ROUNDS - 1 if advisor.edits_requests else 0):
        made = replayer.combined([text, *(finding.change for finding in found.values())])
        if made == tried or not _leaves_notable_loss(replayer, made):
            break
        tried = made
        for one in filter(takes, _findings_after(advisor, made)):
            if (first := found.get(subject(one))) is None and one.change:
                found[subject(one)] = one
            elif first and _groups(one) - _groups(first):
                found[subject(one)] = replace(first, change=replayer.combined([first.change, one.change]))
    return list(found.values()), superseded


def subject(finding: Finding) -> Hashable:
    """What a finding of the cache is about, so that it is known again in another analysis of the same requests."""
    cause = finding.cause
    # A hosted cache's are about all applications at once.
    is_of_one = cause.kind in ("isolation", "short_prefix")
    return cause.kind, cause.where, finding.application if is_of_one else None


def _groups(finding: Finding) -> set[tuple[int, ...]]:
    return {group for edit in finding.change.edits for group in edit.groups}


def _leaves_notable_loss(replayer: Replayer, change: Change) -> bool:
    """Whether a cache that keeps everything would hit notably more of the changed requests."""
    real, ideal = replayer.totals(change), replayer.totals(Change(change.fixes, setup=replayer.setup.ideal()))
    return bool(real and ideal and ideal.hit_rate - real.hit_rate >= NOTABLE / 2)


def _findings_after(advisor: Advisor, change: Change) -> Iterable[Finding]:
    """Each with its fix as a change to the log's own cache."""
    if not (fixed := advisor.replayer.after(change)):
        return
    for finding in type(advisor)(fixed).findings():
        setup = finding.change.setup and rebased(fixed.setup, finding.change.setup, advisor.replayer.setup)
        yield replace(finding, change=replace(finding.change, setup=setup), is_hidden=True)


class _Planner:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        # Changes are always combined in the order that they were first seen, so that equal sets replay only once.
        self._order: dict[Change, int] = {}

    def change(self, steps: Iterable[Finding]) -> Change:
        changes = [step.change for step in steps]
        for change in changes:
            self._order.setdefault(change, len(self._order))
        return self._replayer.combined(sorted(changes, key=self._order.__getitem__))

    def gain(self, made: Sequence[Finding], more: Sequence[Finding]) -> float:
        """As a share of the log's bill. Fixes that the cache or the template refuses together gain nothing."""
        before, after = (self._replayer.totals(self.change(steps)) for steps in (made, [*made, *more]))
        return -(after - before).share_of(self._replayer.now) if before and after else 0

    def rivals(self, candidates: Sequence[Finding]) -> list[Finding]:
        """Those that set an option of the cache which a better fix sets too."""
        taken, rivals = set[str](), []
        of_setup = [finding for finding in candidates if finding.change.setup]
        for finding in sorted(of_setup, key=lambda finding: -self.gain([], [finding])):
            if taken & (options := changed_fields(self._replayer.setup, finding.change.setup)):
                rivals.append(finding)
            else:
                taken |= options
        return rivals

    def needed(self, candidates: Sequence[Finding]) -> list[Finding]:
        """Without each fix that the others make needless. One that pays only with another stays."""
        steps = list(candidates)

        def worth(step: Finding) -> float:
            others = [other for other in steps if other is not step]
            return self.gain(others if any(_meet(step, other) for other in others) else [], [step])

        while steps:
            if worth(least := min(reversed(steps), key=worth)) < LEAST_GAIN:
                steps.remove(least)
            elif self.gain([], steps) < LEAST_GAIN:
                # Each is needed for the others' sake, and together they still do not pay.
                return []
            else:
                break
        return steps

    def in_order(self, steps: Sequence[Finding]) -> list[Finding]:
        """Each next step is the one that gains most, given those before it."""
        made, left, planned = list[Finding](), list(steps), []

        def priority(step: Finding) -> tuple[bool, bool, float]:
            gain = self.gain(made if any(_meet(step, other) for other in made) else [], [step])
            # Where no step pays yet, a fault that shows comes before one that it hides.
            return gain >= LEAST_GAIN, gain >= LEAST_GAIN or not step.is_hidden, gain

        while left:
            left.remove(step := max(left, key=priority))
            before, after = self.change(made), self.change([*made, step])
            old, new = self._replayer.totals(before), self._replayer.totals(after)
            if not (old and new):
                planned.append(self.tried_alone(step).with_note("It cannot be replayed with the steps before it."))
                continue
            step_made = replace(self.tried_alone(step), delta=new - old, example=self._example(step, before, after))
            if left and old.computed - new.computed < _LITTLE * step.lost_tokens:
                step_made = step_made.with_note("It pays off with the steps after it.")
            made.append(step)
            planned.append(step_made)
        return planned

    def tried_alone(self, finding: Finding) -> Finding:
        after: Totals | None = self._replayer.totals(self.change([finding]))
        return replace(finding, delta_alone=after and after - self._replayer.now)

    def _example(self, step: Finding, before: Change, after: Change) -> Example | None:
        """The first request that the step changes, among those that the fault cost if it can be."""
        if not (step.change.fixes or step.change.edits):
            return None
        history, old, new = self._replayer.history, self._replayer.prompts(before), self._replayer.prompts(after)
        for index in (*step.quoted[-1:], *step.losses, *(new or ())):
            logged = history[index].request
            was, now = (prompts[index].request if prompts and index in prompts else logged for prompts in (old, new))
            # By repr, as equal dicts may have their keys in another order.
            if was is not now and repr(was) != repr(now):
                return Example(logged, was, now)
        return None


def _meet(one: Finding, other: Finding) -> bool:
    """Whether one fix can change what the other gains, but for the room that they share in the cache."""
    ours, theirs = one.change.applications, other.change.applications
    return ours is None or theirs is None or bool(ours & theirs)
