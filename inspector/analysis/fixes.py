"""Applies findings' fixes to the log, and replays it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import asdict, replace

from engine.errors import RequestError
from inspector.analysis.side_effects import SideEffects, side_effects
from inspector.diagnosis.cause import Fix, Traffic
from inspector.diagnosis.diagnoser import Diagnoser
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request, has_text
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Totals, totals
from inspector.predict.keys import KeyedRequest, KeyMaker
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.prompts.tokenizing import tokenized
from inspector.runtime.workers import Workers


class FaultFix(Struct, frozen=True, eq=False):
    """One fault's fix, for all requests of its applications."""

    applications: frozenset[int]
    # Each with what its detector noted.
    steps: Mapping[Fix, frozenset[str]]
    # One that was found in a fixed log comes after the fixes that made that log.
    round: int = 0


Fixes = tuple[FaultFix, ...]


class Replayed(Totals, frozen=True):
    # On one cache that keeps everything, where the server cannot hide what a fix is worth.
    least_computed: int = 0
    side_effects: SideEffects = SideEffects()
    # What else had to change on a hosted cache, for the fix to pay.
    also: tuple[str, ...] = ()


class _Applied(Struct, frozen=True):
    fixes: Fixes
    # Of the requests that change, by index. There are no jobs if one of them could not be served.
    requests: dict[int, Request]
    keyed_requests: dict[int, KeyedRequest] | None
    side_effects: SideEffects


class FixEvaluator:
    def __init__(
        self, reports: Sequence[MissReport], encoder: Encoder, deployment: Deployment, workers: Workers | None = None
    ) -> None:
        self._reports, self._workers = reports, workers or Workers()
        self._encoder = encoder.for_fixes()
        self._deployment = deployment
        self._maker = KeyMaker(deployment)
        # For each set of applications, only the latest is kept.
        self._applied: dict[frozenset[int], _Applied] = {}
        self._replayed: dict[Fixes, Replayed | None] = {}
        self._previous = {r.index: r.diagnosis.previous for r in reports if r.diagnosis.previous is not None}

    @cached_property
    def keyed_requests(self) -> list[KeyedRequest]:
        """Of the prompts as they are. Keys compare only within one maker, so these are made here too."""
        return [self._maker.of(report.prompt) for report in self._reports]

    def has_text(self, fix: FaultFix) -> bool:
        return all(has_text(request.prompt) for request in self._requests(fix))

    def can_fix(self, fix: FaultFix) -> bool:
        """Changed text has to be tokenized, and by the tokenizer that the rest of the log went through."""
        return self.has_text(fix) and all(map(self._encoder.can_tokenize, self._requests(fix)))

    def apply(self, fixes: Fixes) -> dict[int, Request]:
        """The requests that change, by index."""
        return {index: request for part in self._parts(fixes) for index, request in part.requests.items()}

    def replay(self, fixes: Fixes) -> Replayed | None:
        """The whole log. None if a fixed request could not be served, as the figures would not compare."""
        if fixes not in self._replayed:
            keyed_requests = self.fixed_requests(fixes)
            self._replayed[fixes] = None if keyed_requests is None else self._totals(keyed_requests, fixes)
        return self._replayed[fixes]

    def diagnose(self, fixes: Fixes) -> list[MissReport]:
        """The reports, with what the fixed prompts' text would still cost. Each keeps its application."""
        prompts = (keyed.prompt for keyed in self.fixed_requests(fixes) or ())
        return diagnosed(zip(prompts, self._reports, strict=False), self._encoder)

    def _requests(self, fix: FaultFix) -> list[Request]:
        return [report.prompt.request for report in self._reports if report.diagnosis.application in fix.applications]

    def _totals(self, keyed_requests: Sequence[KeyedRequest], fixes: Fixes) -> Replayed:
        ideal = self._deployment.ideal()
        on = {one: totals(keyed_requests, one) for one in {self._deployment, ideal}}
        effects = sum((part.side_effects for part in self._parts(fixes)), SideEffects())
        return Replayed(**asdict(on[self._deployment]), least_computed=on[ideal].computed, side_effects=effects)

    def _parts(self, fixes: Fixes) -> Iterator[_Applied]:
        """Fixes of different applications do not meet, so each set of them is applied once for all replays."""
        for applications, own in _by_applications(fixes).items():
            known = self._applied.get(applications)
            if known is None or known.fixes != own:
                known = self._applied[applications] = self._apply(own)
            yield known

    def _apply(self, fixes: Fixes) -> _Applied:
        changed: dict[int, Request] = {}
        effects = SideEffects()
        steps = [(fix, step) for fix in fixes for step in fix.steps]
        for fix, step in sorted(steps, key=lambda pair: (pair[0].round, pair[1].stage)):
            requests = [changed.get(request.index, request) for request in self._requests(fix)]
            prompts = step.apply(Traffic(requests, self._previous, fix.steps[step]))
            effects += side_effects(step.effect, [request.prompt for request in requests], prompts)
            for request, prompt in zip(requests, prompts, strict=True):
                old = request.prompt
                # By repr too, as equal dicts may have their keys in another order.
                if prompt is not old and (prompt != old or repr(prompt) != repr(old)):
                    changed[request.index] = replace(request, prompt=prompt, server_ids=None)
        return _Applied(fixes, changed, self._with_keys(changed), effects)

    def _with_keys(self, changed: Mapping[int, Request]) -> dict[int, KeyedRequest] | None:
        made = tokenized(list(changed.values()), self._encoder, self._workers)
        prompts = {p.index: p for p in made if isinstance(p, TokenizedRequest)}
        if len(prompts) < len(changed):
            return None
        try:
            # A recording's encoder does not know the name that the model ran under.
            return {
                keyed.prompt.index: self._maker.of(replace(prompt, model=keyed.prompt.model), keyed)
                for keyed in self.keyed_requests
                if (prompt := prompts.get(keyed.prompt.index))
            }
        except RequestError:
            return None

    def fixed_requests(self, fixes: Fixes) -> list[KeyedRequest] | None:
        """None if a fixed request could not be served."""
        fixed: dict[int, KeyedRequest] = {}
        for part in self._parts(fixes):
            if part.keyed_requests is None:
                return None
            fixed |= part.keyed_requests
        return [fixed.get(keyed.prompt.index, keyed) for keyed in self.keyed_requests]


def diagnosed(pairs: Iterable[tuple[TokenizedRequest, MissReport]], encoder: Encoder) -> list[MissReport]:
    """Each report with this prompt, and with what its text costs among these. It keeps its application."""
    diagnoser, again = Diagnoser(encoder, FOR_A_FILE), []
    for prompt, report in pairs:
        diagnosis = replace(diagnoser.observe(prompt), application=report.diagnosis.application)
        diagnoser.add_reply(prompt)
        again.append(replace(report, prompt=prompt, diagnosis=diagnosis))
    return again


def _by_applications(fixes: Fixes) -> dict[frozenset[int], Fixes]:
    """No two sets of applications overlap. Each has its fixes in their order."""
    sets: list[frozenset[int]] = []
    for fix in fixes:
        apart = [known for known in sets if not known & fix.applications]
        sets = [*apart, fix.applications.union(*(known for known in sets if known not in apart))]
    return {own: tuple(fix for fix in fixes if fix.applications & own) for own in sets}
