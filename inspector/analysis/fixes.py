"""Applies the fixes of faults to a log's prompts, and tells what they do beyond their purpose."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat, content_text
from inspector.diagnosis.cause import Effect, Fix, Traffic
from inspector.diagnosis.document import SYSTEM_ROLES, squeeze, text_fields
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Prompt, Request


class FaultFix(Struct, frozen=True, eq=False):
    """One fault's fix, for all requests of its applications."""

    applications: frozenset[int]
    # Each with what its detector noted.
    steps: Mapping[Fix, frozenset[str]]
    # One that was found in a fixed log comes after the fixes that made that log.
    round: int = 0
    # The requests that it cost. None if all are to be fixed.
    faulty: frozenset[int] | None = None

    def requests(self, reports: Iterable[MissReport]) -> list[Request]:
        return [report.prompt.request for report in reports if report.diagnosis.application in self.applications]


Fixes = tuple[FaultFix, ...]


# A fault's fix, and one of its steps.
_Step = tuple[FaultFix, Fix]
# For each set of applications, the requests are kept as they were after this many of the latest steps.
_STEPS_KEPT = 16


class Applied(Struct, frozen=True):
    # The requests that change, by index.
    requests: Mapping[int, Request]
    leaves_system_prompt: bool = False
    # Prompts that differed only in an order, and are now copies of another.
    copies: int = 0


class Fixer:
    """A plan tries many sets of fixes that begin with the same steps. Those steps are made only once."""

    def __init__(self, reports: Sequence[MissReport]) -> None:
        self._reports = reports
        # Steps of one stage are made in the order that their fixes first came, so equal sets give equal prompts.
        self._order: dict[FaultFix, int] = {}
        self._made = defaultdict[frozenset[int], LRUCache[tuple[_Step, ...], Applied]](lambda: LRUCache(_STEPS_KEPT))

    def in_order(self, fixes: Fixes) -> Fixes:
        for fix in fixes:
            self._order.setdefault(fix, len(self._order))
        return tuple(sorted(fixes, key=self._order.__getitem__))

    def applied(self, fixes: Fixes) -> Applied:
        steps = ((fix, step) for fix in self.in_order(fixes) for step in fix.steps)
        return self._after_all(tuple(sorted(steps, key=lambda pair: (pair[0].round, pair[1].stage))))

    def _after_all(self, steps: tuple[_Step, ...]) -> Applied:
        if not steps:
            return Applied({})
        made = self._made[steps[0][0].applications]
        if (applied := made.get(steps)) is None:
            applied = made[steps] = self._after(self._after_all(steps[:-1]), *steps[-1])
        return applied

    @cached_property
    def _previous(self) -> dict[int, int]:
        return {report.index: before for report in self._reports if (before := report.diagnosis.previous) is not None}

    def _after(self, before: Applied, fix: FaultFix, step: Fix) -> Applied:
        changed, leaves_system_prompt, copies = dict(before.requests), before.leaves_system_prompt, before.copies
        requests = [changed.get(request.index, request) for request in fix.requests(self._reports)]
        prompts = step.apply(Traffic(requests, self._previous, fix.steps[step], _spared(fix, step, self._reports)))
        if step.effect is Effect.REORDERS:
            copies += max(_distinct(request.prompt for request in requests) - _distinct(prompts), 0)
        for request, new in zip(requests, prompts, strict=True):
            if _differs(old := request.prompt, new):
                changed[request.index] = replace(request, prompt=new, server_ids=None)
                if step.effect in (Effect.MOVES, Effect.KEEPS) and not leaves_system_prompt:
                    leaves_system_prompt = _system_text(old) != _system_text(new)
        return Applied(changed, leaves_system_prompt, copies)


def _differs(old: Prompt, new: Prompt) -> bool:
    if old != new:
        return True
    if old is new or not (isinstance(old, Chat) and isinstance(new, Chat)):
        return False
    # Equal dicts may have their keys in another order.
    parts = zip(*((*chat.messages, chat.tools, chat.template_kwargs) for chat in (old, new)), strict=True)
    return any(one is not other and repr(one) != repr(other) for one, other in parts)


def _spared(fix: FaultFix, step: Fix, reports: Iterable[MissReport]) -> frozenset[int]:
    """The requests where this step would mend another fault, whose saving would then pass for this one's."""
    return frozenset(
        report.index
        for report in (reports if fix.faulty is not None else ())
        if report.index not in (fix.faulty or ())
        and any(other.apply is step.apply for loss in report.diagnosis.losses for other in loss.cause.fixes)
    )


def by_applications(fixes: Fixes) -> dict[frozenset[int], Fixes]:
    """No two sets of applications overlap. Each has its fixes in their order."""
    sets: list[frozenset[int]] = []
    for fix in fixes:
        apart = [known for known in sets if not known & fix.applications]
        sets = [*apart, fix.applications.union(*(known for known in sets if known not in apart))]
    return {applications: tuple(fix for fix in fixes if fix.applications & applications) for applications in sets}


def _distinct(prompts: Iterable[Prompt]) -> int:
    """By their messages alone: nobody shuffles tools on purpose."""
    return len({tuple(field.text for field in text_fields(prompt)) for prompt in prompts})


def _system_text(prompt: Prompt) -> str:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return squeeze("".join(content_text(m.get("content") or "") for m in messages if m.get("role") in SYSTEM_ROLES))
