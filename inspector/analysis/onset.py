"""When a fault began and ended, and on which models."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import compress, count

from msgspec.structs import replace

from inspector.analysis.finding import Finding, Onset
from inspector.analysis.history import History
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request

# A model with less of a finding's loss is not named for it.
_WORTH_NAMING = 0.05
# Two rates have to explain the losses this much better than one does, as a natural logarithm. That is 150 to 1.
_EVIDENCE = 5
# With more than this share of its losses before it, a rise is not where a fault began.
_MOST_STRAYS = 0.1


def with_onset_and_models(finding: Finding, history: History) -> Finding:
    names, is_lost, by_model = list(history.model_names), bytearray(len(history)), Counter[int]()
    for index, tokens in finding.losses.items():
        if (at := history.arrival_of(index)) is not None:
            is_lost[at] = 1
            by_model[history.models[at]] += tokens
    if not by_model:
        return finding
    named = (model for model, tokens in by_model.most_common() if tokens >= _WORTH_NAMING * by_model.total())
    models = tuple(filter(None, map(names.__getitem__, named)))
    # A fault can make its requests look like another application, so all requests to its models count.
    arrivals = array("q", compress(count(), map(by_model.__contains__, history.models)))
    lost = bytes(map(is_lost.__getitem__, arrivals))

    def request(at: int) -> Request:
        return history.reports[arrivals[at]].prompt.request

    # Find where the fault stops by running `onset` on the reversed list. One more loss after that, and it is not over.
    (first, began), (from_end, ended) = onset(lost), onset(lost[::-1])
    until = request(-1 - from_end) if ended and len(lost) - 1 - from_end == lost.rindex(1) else None
    strays = frozenset(request(at).index for at in compress(range(first), lost))
    since = Onset(request(first), request(first - 1) if began else None, strays, first <= max(2, len(lost) / 10))
    # Only a fault in the text has other evidence in its requests' diagnoses.
    if finding.keys and finding.quoted and finding.quoted[-1] in strays:
        report = history[since.request.index]
        # Of a long log, only the sample's requests still have their evidence.
        if sample := history.sample:
            later = (one for one in sample.reports if one.index in finding.losses and one.index not in strays)
            report = next((one for one in later if _quoting(finding, one).quoted), report)
        finding = _quoting(finding, report)
    return replace(finding, onset=since, until=until, models=models if len(names) > len(models) else ())


def _quoting(finding: Finding, report: MissReport) -> Finding:
    """With this request's evidence, or with none if the log no longer has it."""
    diagnosis = report.diagnosis
    same = (cause for cause, _ in diagnosis.losses if cause.finding_key(diagnosis.application) in finding.keys)
    evidence = next((cause.evidence for cause in same), ())
    quoted = (diagnosis.relative.index, report.index) if evidence and diagnosis.relative else ()
    return replace(finding, cause=replace(finding.cause, evidence=evidence), quoted=quoted)


def onset(lost: Sequence[int]) -> tuple[int, bool]:
    """Where in `lost` it begins, and whether a time without it came before. Stray losses then do not count.

    `lost` has 1 or 0 for each request that the fault could have met, in order of time.
    """
    total, length, best = sum(lost), len(lost), (0.0, 0)
    for seen, at in enumerate(compress(range(length), lost)):
        if at and seen <= _MOST_STRAYS * total and seen / at < (total - seen) / (length - at) / 4:
            best = max(best, (_fit(seen, at) + _fit(total - seen, length - at) - _fit(total, length), at))
    gain, at = best
    return (at, True) if gain > _EVIDENCE else (lost.index(1), False)


def _fit(losses: int, requests: int) -> float:
    """The log-likelihood of this many losses, at their own rate."""
    return sum(count * math.log(count / requests) for count in (losses, requests - losses) if count)
