"""Applies findings' fixes to the log, and replays it."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.diagnosis.cause import Fix
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request, has_text
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.jobs import Job, JobMaker
from inspector.simulation.replay import Deployment, hit_rate


class ApplicationFix(Struct, frozen=True, eq=False):
    """One finding's fix, for all requests of its application."""

    application: int
    # Each with what its detector noted.
    steps: Mapping[Fix, frozenset[str]]


class FixEvaluator:
    def __init__(
        self, reports: Sequence[MissReport], jobs: Callable[[], Sequence[Job]], encoder: Encoder, deployment: Deployment
    ) -> None:
        """`jobs` is called only if there is a fix to replay, as the dashboard has to hash its prompts for it."""
        self._jobs = jobs
        self._encoder = encoder.for_fixes()
        self._deployment = deployment
        self._maker = JobMaker(deployment.cache)
        self._applied: dict[tuple[ApplicationFix, ...], dict[int, Request]] = {}
        self._measured: dict[tuple[ApplicationFix, ...], tuple[float | None, float | None]] = {}
        self._members: dict[int, list[Request]] = {}
        for report in reports:
            self._members.setdefault(report.diagnosis.application, []).append(report.prompt.request)

    def has_text(self, application: int) -> bool:
        return all(has_text(request.prompt) for request in self._members[application])

    def can_fix(self, application: int) -> bool:
        """Changed text has to be tokenized, and by the tokenizer that the rest of the log went through."""
        return self.has_text(application) and all(map(self._encoder.can_tokenize, self._members[application]))

    def apply(self, fixes: Sequence[ApplicationFix]) -> dict[int, Request]:
        """The requests that change, by index."""
        if (changed := self._applied.get(tuple(fixes))) is not None:
            return changed
        # Only the latest is kept: it is asked for again when it turns out to be the one to save.
        changed = {}
        self._applied = {tuple(fixes): changed}
        for fix in fixes:
            for step, notes in fix.steps.items():
                requests = [changed.get(request.index, request) for request in self._members[fix.application]]
                for request, prompt in zip(requests, step(requests, notes), strict=True):
                    old = request.prompt
                    # By repr too, as equal dicts may have their keys in another order.
                    if prompt is not old and (prompt != old or repr(prompt) != repr(old)):
                        changed[request.index] = replace(request, prompt=prompt, server_ids=None)
        return changed

    def rate(self, fixes: tuple[ApplicationFix, ...]) -> float | None:
        """The whole log's. None if a fixed request could not be served, as the rates would not compare."""
        return self._measure(fixes)[0]

    def potential(self, fixes: tuple[ApplicationFix, ...]) -> float | None:
        """The same on one unlimited cache, where a small pool or a router cannot hide what a fix is worth."""
        return self._measure(fixes)[1]

    def _measure(self, fixes: tuple[ApplicationFix, ...]) -> tuple[float | None, float | None]:
        if fixes not in self._measured:
            jobs = self._fixed_jobs(self.apply(fixes))
            unlimited = replace(self._deployment.with_blocks(None), replicas=1)
            rates = {one: hit_rate(jobs, one) for one in {self._deployment, unlimited}} if jobs else {}
            self._measured[fixes] = (rates.get(self._deployment), rates.get(unlimited))
        return self._measured[fixes]

    def _fixed_jobs(self, changed: Mapping[int, Request]) -> list[Job] | None:
        prompts = {p.index: p for p in self._encoder.encode_all(changed.values()) if isinstance(p, TokenizedRequest)}
        if len(prompts) < len(changed):
            return None

        def fixed(job: Job) -> Job:
            prompt = prompts.get(job.prompt.index)
            # A recording's encoder does not know the name that the model ran under.
            return self._maker.of(replace(prompt, model=job.prompt.model), job.conversation) if prompt else job

        try:
            return list(map(fixed, self._jobs()))
        except RequestError:
            return None
