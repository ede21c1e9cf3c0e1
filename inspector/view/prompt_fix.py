"""One prompt's fix, tried on it and on the earlier prompt that it should have matched."""

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.analysis.fixes import FaultFix, Fixer
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request, has_text
from inspector.prompts.encoder import Encoder


class FixedPair(Struct, frozen=True):
    earlier: Request
    request: Request
    # The fixed prompt's tokens, and those in full blocks that it shares with the fixed earlier one.
    num_tokens: int
    shared_tokens: int


def has_fix(report: MissReport | None) -> bool:
    return report is not None and any(loss.cause.fixes for loss in report.diagnosis.losses)


def fix_prompt(report: MissReport, encoder: Encoder, block_size: int) -> FixedPair | None:
    """None where no fix is mechanical, or its text cannot be tokenized as the engine's was."""
    if not has_fix(report) or report.diagnosis.relative is None:
        return None
    sides = (report.diagnosis.relative, report.prompt)
    if not all(has_text(side.request.prompt) and encoder.can_tokenize(side.request) for side in sides):
        return None
    steps = {fix: cause.notes for cause, _ in report.diagnosis.losses for fix in cause.fixes}
    # The earlier prompt is taken for the first of its conversation.
    before = replace(report, prompt=sides[0], diagnosis=replace(report.diagnosis, previous=None))
    previous = before.index if report.diagnosis.previous == before.index else None
    reports = [before, replace(report, diagnosis=replace(report.diagnosis, previous=previous))]
    fix = FaultFix(frozenset([report.diagnosis.application]), steps)
    fixed = Fixer(reports).applied((fix,)).requests
    pair = [replace(fixed.get(side.index, side.request), fix_of=side.index, server_ids=None) for side in sides]
    try:
        earlier, prompt = map(encoder.for_fixes().encode, pair)
    except RequestError:
        return None
    shared = min(prompt.shared_tokens(earlier), prompt.num_tokens - 1)
    return FixedPair(pair[0], pair[1], *map(report.as_billed, (prompt.num_tokens, shared // block_size * block_size)))
