"""What a log's usage alone can tell: the calls at which the cached count fell or stalled."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.finding import Conclusion, Drop, Sign
from inspector.analysis.result import Analysis
from inspector.logs.request import Event, Request

# The shortest time for which Anthropic and OpenAI keep an unused prefix.
_IDLE_SECONDS = 300
# They cache nothing shorter, so a call may lack this much of the one before it with no fault.
_LEAST_CACHED = 1024


class UsageAdvisor(Advisor):
    def conclude(self, found: Conclusion) -> Conclusion:
        return Conclusion(drops=list(self._drops()))

    def describe(self, analysis: Analysis) -> Analysis:
        hint = analysis.log.field_hint
        warnings = [f"To replay its prompts, pass --field {hint}."] if hint else []
        return replace(analysis, estimated=True, warnings=warnings)

    def _drops(self) -> Iterator[Drop]:
        reports = self.history.reports
        sizes = Counter((report.prompt.request.session, report.prompt.request.thread) for report in reports)
        last: dict[object, Request] = {}
        for call in (report.prompt.request for report in reports if report.prompt_tokens):
            # Tracers give each call an id of its own where the application sets none. Those go by their model.
            is_linked = bool(call.session or call.thread) and sizes[call.session, call.thread] > 1
            key = (call.session, call.thread) if is_linked else call.model
            previous, last[key] = last.get(key), call
            if previous and (drop := _drop(previous, call, is_linked)):
                yield drop


def _drop(previous: Request, call: Request, is_linked: bool) -> Drop | None:
    before, now = previous.reported_prompt_tokens or 0, call.reported_prompt_tokens or 0
    cached, was = call.reported_cached_tokens or 0, previous.reported_cached_tokens or 0
    fell, lost = cached < was, max(min(before, now) - cached, 0)
    stalled = lost >= max(_LEAST_CACHED, min(before, now) / 2)
    # Calls that are not known to be of one conversation need not share much, so only a deep fall tells.
    if not ((fell or stalled) if is_linked else cached < min(was, now) / 2):
        return None
    lost = lost if is_linked else min(was, now) - cached
    gap = None if call.time is None or previous.time is None else call.time - previous.time
    signs: list[Sign] = [*call.events]
    if call.model != previous.model:
        signs.append("other_model")
    if gap is not None and gap >= _IDLE_SECONDS:
        signs.append("idle")
    if now < before and not {Event.COMPACTION, Event.REWIND} & set(call.events):
        signs.append("shorter_prompt")
    return Drop(call, previous, fell, lost, gap, tuple(signs))
