"""Sets the provider's own diagnosis of a miss against ours, where a log has both that and the prompts."""

from collections.abc import Iterator
from typing import NamedTuple

from inspector.analysis.finding import Conclusion
from inspector.analysis.history import History
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import usage as causes
from inspector.diagnosis.miss_report import MissReport
from inspector.predict.hosted.blocks import PromptPart, blocks_as_sent


class Disagreement(NamedTuple):
    request: int
    # The provider's name for the reason, and the place that we find changed, if any.
    theirs: str
    ours: str | None


def disagreements(history: History, found: Conclusion) -> Iterator[Disagreement]:
    for index in (report.index for report in history.reports if report.request.miss_reason in causes.DIAGNOSED):
        # A long log has a request's text only when it is asked for by index.
        report = history[index]
        reason, ours = report.request.miss_reason or "", _places(report, found)
        agreeing = {causes.DIAGNOSED[reason].where}
        if reason == "input_changed":
            agreeing.add(causes.SYSTEM.where)
        if ours is not None and agreeing.isdisjoint(ours):
            yield Disagreement(index, reason, next(iter(ours), None))


def _places(report: MissReport, found: Conclusion) -> list[str] | None:
    """In the words of the provider's causes. None where our part of the log is too small to tell."""
    of_cache: list[Cause] = [cause for cause, _ in found.losses_of(report) if cause.kind == "setting_changed"]
    switches = (one.cause for one in found.findings if one.cause.where == "model" and report.index in one.losses)
    places, earlier = [cause.where for cause in (*switches, *of_cache)], report.diagnosis.earlier
    if earlier is None:
        return places or None
    old, new = blocks_as_sent(earlier.request), blocks_as_sent(report.request)
    pairs = ((before, now) for before, now in zip(old, new, strict=False) if before.text != now.text)
    if first := next(pairs, None):
        places.append(PromptPart(min(block.section for block in first)).name.lower())
    return places
