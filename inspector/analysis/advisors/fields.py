"""Causes outside the text. Where the server hit less than it could have, this finds the field that goes with that.

Each field gives a few suspects: that it changed, and that it has a certain value. A suspect is blamed if the requests
that it concerns miss, and comparable requests that it does not concern hit.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from itertools import islice
from typing import NamedTuple

from cachebox import LRUCache

from inspector.analysis.advisors.known_fields import KnownField, known_field
from inspector.analysis.finding import Finding, worth_telling
from inspector.analysis.history import History
from inspector.analysis.losses import Losses
from inspector.analysis.shortfalls import Shortfall
from inspector.analysis.sums import NOTABLE
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.runtime.wording import count, visible

# How much better two miss rates must fit than one, as a natural logarithm. A log has some hundred suspects, so one
# that is not known to matter needs odds of 3,000 to 1. A known one needs 50 to 1.
_EVIDENCE, _EVIDENCE_OF_KNOWN = 8, 4
_LEAST_MISSES, _LEAST_MISSES_OF_KNOWN = 3, 2
# With fewer requests to compare with, a log can neither prove nor clear a field.
_LEAST_CONTRAST = 5
# A long log is judged by this many requests from its first miss on, and each is compared with this many before it.
_MOST_JUDGED = _MOST_REMEMBERED = 10_000
_MOST_FINDINGS = 4
_UNSET = ("false", "-1")

Values = Mapping[str, str]


class _How(IntEnum):
    """Of two that fit equally well, the first is blamed."""

    # It differs from that of the request whose prefix should have been read.
    CHANGED = auto()
    # It has changed, to a value that the application had not had. This fits where each value has its own cache.
    NEW = auto()
    # Any request since that one had another value. This fits where a change empties the cache.
    INTERRUPTED = auto()
    SET = auto()
    UNSET = auto()
    EQUALS = auto()


class _Suspect(NamedTuple):
    path: str
    how: _How
    value: str | None = None

    @property
    def is_of_reply(self) -> bool:
        return self.path.startswith("response.")


class _Call(NamedTuple):
    arrival: int
    # Its request's index.
    number: int
    application: int
    values: Values


class _Case(NamedTuple):
    """A call that should have hit."""

    call: _Call
    shortfall: Shortfall
    # Only calls of one group are comparable. Otherwise any label of an application or a session would seem a cause.
    group: Hashable
    # Each with the call that it is set against.
    suspects: dict[_Suspect, _Call]


class _Contrast(NamedTuple):
    """The misses and the requests that a suspect concerns, and those of the others."""

    misses: int
    requests: int
    other_misses: int
    others: int

    @property
    def mostly_misses(self) -> bool:
        return self.misses >= _LEAST_MISSES and 2 * self.misses > self.requests

    @property
    def evidence(self) -> float:
        """0 unless its requests miss at least three times as often as the others."""
        if not self.others or self.misses * self.others < 3 * self.other_misses * self.requests:
            return 0
        together = _fit(self.misses + self.other_misses, self.requests + self.others)
        return _fit(self.misses, self.requests) + _fit(self.other_misses, self.others) - together


class _Blame(NamedTuple):
    suspect: _Suspect
    known: KnownField | None
    contrast: _Contrast
    is_proven: bool

    @property
    def rank(self) -> tuple[object, ...]:
        """Lowest first. A field that is known to matter wins over one that fits only a little better."""
        evidence = self.contrast.evidence * (1.5 if self.known else 1) if self.is_proven else 0
        suspect = self.suspect
        return -round(evidence, 6), -self.contrast.misses, suspect.is_of_reply, suspect.how, suspect.path


def field_findings(history: History) -> list[Finding]:
    tokens = history.sums.prompt_tokens
    if history.shortfalls.missed_tokens < max(NOTABLE * tokens, 1):
        return []
    cases, blamed = _judged(history), list[Sequence[_Blame]]()
    while len(blamed) < _MOST_FINDINGS and (fitting := _blames(cases, history.setup.facts.is_own_server)):
        best = fitting[0].suspect
        blamed.append(
            [one for one in fitting if all((best in c.suspects) == (one.suspect in c.suspects) for c in cases)]
        )
        cases = [case for case in cases if best not in case.suspects]
    losses, worst, applications = [Losses() for _ in blamed], dict[int, _Case](), defaultdict[int, set[int]](set)
    for case in _cases(history) if blamed else ():
        at = next((at for at, alike in enumerate(blamed) if alike[0].suspect in case.suspects), None)
        if at is not None and case.shortfall.tokens:
            losses[at].add(case.call.number, case.shortfall.tokens)
            applications[at].add(case.call.application)
            worst[at] = max(worst.get(at, case), case, key=lambda one: one.shortfall.tokens)
    return [
        _finding(blamed[at], losses[at], case, len(applications[at]) == 1, history.setup.facts.unit is not None)
        for at, case in sorted(worst.items())
        if worth_telling(losses[at], tokens, history)
    ]


def _judged(history: History) -> list[_Case]:
    """In a long log, a stretch that begins shortly before the misses are a tenth of the way through."""
    missed, start = 0, 0
    for at, shortfall in enumerate(history.shortfalls):
        missed += shortfall.tokens if shortfall.is_miss else 0
        if missed < history.shortfalls.missed_tokens / 10:
            start = max(at - _MOST_JUDGED // 2, 0)
    return list(islice(_cases(history), start, start + _MOST_JUDGED))


def _cases(history: History) -> Iterator[_Case]:
    shortfalls, past = iter(history.shortfalls), defaultdict[str, _Past](_Past)
    due = next(shortfalls, None)
    for arrival, report in enumerate(history.reports):
        if report.reported is None:
            continue
        model, application = report.prompt.model, report.diagnosis.application
        call = _Call(arrival, report.index, application, report.request.other_fields)
        shortfall = due if due and due.arrival == arrival else None
        suspects = past[model].add(call, shortfall.nearest if shortfall else None)
        if shortfall:
            due = next(shortfalls, None)
            if suspects:
                yield _Case(call, shortfall, (model, application, shortfall.continues), suspects)


class _Past:
    """The latest calls to one model."""

    def __init__(self) -> None:
        self._by_index = LRUCache[int, _Call](_MOST_REMEMBERED)
        self._seen = LRUCache[tuple[int, str, str | None], None](10 * _MOST_REMEMBERED)
        self._latest: _Call | None = None
        # By path, the last call that had another value than the latest one has.
        self._last_other: dict[str, _Call] = {}

    def add(self, call: _Call, nearest: int | None) -> dict[_Suspect, _Call]:
        """Returns its suspects, if the call whose prefix it should have read is remembered."""
        if before := self._latest:
            self._last_other |= dict.fromkeys(_differing(call.values, before.values), before)
        earlier = None if nearest is None else self._by_index.get(nearest)
        suspects = dict(self._suspects(call, earlier)) if earlier else {}
        self._latest = self._by_index[call.number] = call
        self._seen.update({(call.application, *field): None for field in call.values.items()})
        return suspects

    def _suspects(self, call: _Call, nearest: _Call) -> Iterator[tuple[_Suspect, _Call]]:
        for path, value in call.values.items():
            yield _Suspect(path, _How.EQUALS, value), nearest
            if value not in _UNSET:
                yield _Suspect(path, _How.SET), nearest
        for path, other in self._last_other.items():
            if other.arrival >= nearest.arrival:
                yield _Suspect(path, _How.INTERRUPTED), other
            if path not in call.values:
                yield _Suspect(path, _How.UNSET), other
        for path in _differing(call.values, nearest.values):
            yield _Suspect(path, _How.CHANGED), nearest
            if (call.application, path, call.values.get(path)) not in self._seen:
                yield _Suspect(path, _How.NEW), nearest


def _differing(a: Values, b: Values) -> set[str]:
    return {path for path, _ in a.items() ^ b.items()}


def _blames(cases: Sequence[_Case], is_own_server: bool) -> list[_Blame]:
    """The suspects that fit the misses, best first."""
    # By group and by whether they missed: all cases, and those of each suspect.
    every = Counter((case.group, case.shortfall.is_miss) for case in cases)
    times_missed = Counter(suspect for case in cases if case.shortfall.is_miss for suspect in case.suspects)
    of_suspect = {
        suspect: Counter[tuple[Hashable, bool]]() for suspect, n in times_missed.items() if n >= _LEAST_MISSES_OF_KNOWN
    }
    for case in cases:
        for suspect in case.suspects.keys() & of_suspect.keys():
            of_suspect[suspect][case.group, case.shortfall.is_miss] += 1
    found = []
    for suspect, concerned in of_suspect.items():
        known, others = known_field(suspect.path, is_own_server), every - concerned
        if known and _is_its_known_harm(suspect, known, cases):
            contrast = _contrast(concerned.items(), others.items())
            is_proven = contrast.evidence >= _EVIDENCE_OF_KNOWN
            is_untested = contrast.others < _LEAST_CONTRAST and 2 * contrast.other_misses <= contrast.others
            if is_proven or (is_untested and contrast.mostly_misses):
                found.append(_Blame(suspect, known, contrast, is_proven))
            continue
        if suspect.is_of_reply and suspect.how >= _How.SET and not known:
            # A value in a reply may well be the miss's effect.
            continue
        groups = {group for group, _ in concerned} & {group for group, _ in others}
        contrast = _contrast(*([item for item in side.items() if item[0][0] in groups] for side in (concerned, others)))
        if contrast.mostly_misses and contrast.evidence >= _EVIDENCE:
            found.append(_Blame(suspect, None, contrast, True))
    return sorted(found, key=lambda blame: blame.rank)


def _is_its_known_harm(suspect: _Suspect, known: KnownField, cases: Sequence[_Case]) -> bool:
    if known.value:
        return suspect.value is not None and re.fullmatch(known.value, suspect.value) is not None
    if known.is_flag:
        concerned = (case.call.values for case in cases if suspect in case.suspects)
        has_partner = not known.needs or all(any(path.endswith(known.needs) for path in one) for one in concerned)
        return suspect.how is _How.SET and has_partner
    return suspect.how is _How.CHANGED or (suspect.how is _How.INTERRUPTED and known.only_on == "own server")


def _contrast(*sides: Iterable[tuple[tuple[Hashable, bool], int]]) -> _Contrast:
    figures: list[int] = []
    for side in map(list, sides):
        figures += sum(n for (_, is_miss), n in side if is_miss), sum(n for _, n in side)
    return _Contrast(*figures)


def _fit(misses: int, requests: int) -> float:
    """The log-likelihood of this many misses, at their own rate."""
    return sum(n * math.log(n / requests) for n in (misses, requests - misses) if n)


# For a field that is not known to matter: when requests miss, and what to try.
_KEEP_STEADY = "Keep {} the same for all requests that share a prefix."
_PIN = "{} seems to name what served the request. Route each conversation so that it stays the same."
_WORDING = {
    _How.CHANGED: ("changes", _KEEP_STEADY),
    _How.NEW: ("has a new value", _KEEP_STEADY),
    _How.INTERRUPTED: ("has changed in between", "Keep {} the same for all requests to this model."),
    _How.SET: ("is set", "Leave out {} wherever it is not needed."),
    _How.UNSET: ("is not set", "Set {} on every request."),
    _How.EQUALS: ("has a certain value", "Avoid that value of {}, and use one of those that hit."),
}


def _finding(
    alike: Sequence[_Blame], losses: Losses, case: _Case, has_one_application: bool, is_predicted: bool
) -> Finding:
    """`alike` has the suspects that concern the very same requests, best first. `case` is the one to quote."""
    (suspect, known, contrast, is_proven), path = alike[0], alike[0].suspect.path
    when, advice = _WORDING[suspect.how]
    title = f"Requests miss when {{}} {when}"
    is_unknown = not known
    if not known and suspect.is_of_reply:
        known = KnownField("", "routing", title, advice if suspect.how >= _How.SET else _PIN)
    known = known or KnownField("", "setting_changed", title, advice)
    value, other = case.call.values.get(path), case.suspects[suspect]
    if suspect.how in (_How.SET, _How.EQUALS):
        quoted, evidence = [case.call.number], [Excerpt(f"{path}: ", visible(value or ""), "")]
    else:
        quoted = [other.number, case.call.number]
        evidence = [
            *excerpts(*(f"{path}: {'(not set)' if one is None else one}" for one in (other.values.get(path), value)))
        ]
    hit = "the predicted hit" if is_predicted else "a prefix that had just been sent"
    detail = f"Where it {when}, {contrast.misses:,} of {count(contrast.requests, 'request')} missed {hit}"
    if is_proven:
        detail += f"; elsewhere, {contrast.other_misses:,} of {contrast.others:,} did."
    else:
        detail += ". The log has too few others to compare with, so this is the likely cause, and not a proven one."
    if is_unknown:
        detail += " We do not know this field: if it is filled in after the call, it may be an effect of the misses."
    name = path.rpartition(".")[2]
    if rivals := sorted({one.suspect.path for one in alike if one.suspect.path.rpartition(".")[2] != name}):
        detail += f" The same holds for {', '.join(rivals[:3])}."
    if not is_predicted:
        detail += " Gemini's implicit cache also misses by chance, so a fix may not win back all of this."
    cause = Cause(known.kind, path, known.title.format(path), known.advice.format(f"`{path}`"), tuple(evidence))
    application = case.call.application if has_one_application else None
    return Finding(cause, losses, application, tuple(quoted), detail, is_shortfall=True)
