"""Applies the fixes of faults to a log's prompts, and tells what they do beyond their purpose."""

from collections.abc import Iterable, Mapping, Sequence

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


class Applied(Struct):
    # The requests that change, by index.
    requests: dict[int, Request]
    leaves_system_prompt: bool = False
    # Prompts that differed only in an order, and are now copies of another.
    copies: int = 0


def apply_fixes(fixes: Fixes, reports: Sequence[MissReport]) -> Applied:
    applied = Applied({})
    previous = {report.index: before for report in reports if (before := report.diagnosis.previous) is not None}
    steps = [(fix, step) for fix in fixes for step in fix.steps]
    for fix, step in sorted(steps, key=lambda pair: (pair[0].round, pair[1].stage)):
        requests = [applied.requests.get(request.index, request) for request in fix.requests(reports)]
        prompts = step.apply(Traffic(requests, previous, fix.steps[step], _spared(fix, step, reports)))
        if step.effect is Effect.REORDERS:
            applied.copies += max(_distinct(request.prompt for request in requests) - _distinct(prompts), 0)
        for request, new in zip(requests, prompts, strict=True):
            old = request.prompt
            # By repr too, as equal dicts may have their keys in another order.
            if new is not old and (new != old or repr(new) != repr(old)):
                applied.requests[request.index] = replace(request, prompt=new, server_ids=None)
                if step.effect in (Effect.MOVES, Effect.KEEPS) and not applied.leaves_system_prompt:
                    applied.leaves_system_prompt = _system_text(old) != _system_text(new)
    return applied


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
