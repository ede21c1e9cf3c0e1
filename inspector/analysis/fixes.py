"""Applies findings' fixes to the log, and replays it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.diagnosis.cause import Fix
from inspector.logs.request import Request, Tokens
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.replay import CacheOptions, Jobs, hit_rate
from inspector.simulation.routing import Job


class ApplicationFix(Struct, frozen=True, eq=False):
    application: int
    # Each fix, with what its detector noted.
    steps: Mapping[Fix, frozenset[str]]


class FixEvaluator:
    def __init__(
        self, jobs: Sequence[Job], applications: Sequence[int], encoder: Encoder, options: CacheOptions
    ) -> None:
        self._jobs = jobs
        self._encoder = encoder.for_fixes()
        self._options = options
        self._maker = Jobs(options)
        self._applied: dict[tuple[ApplicationFix, ...], dict[int, Request]] = {}
        self._measured: dict[tuple[ApplicationFix, ...], tuple[float | None, float | None]] = {}
        self._members: dict[int, list[Request]] = {}
        for job, application in zip(jobs, applications, strict=True):
            self._members.setdefault(application, []).append(job.prompt.request)

    def can_fix(self, application: int) -> bool:
        """Changed text has to be tokenized, and by the tokenizer that the rest of the log went through."""
        return all(
            not isinstance(request.prompt, Tokens) and self._encoder.can_tokenize(request)
            for request in self._members[application]
        )

    def lacks_tokenizer(self, application: int) -> bool:
        """Whether it has text to fix, and only ids from an unknown tokenizer stand in the way."""
        members = self._members[application]
        return not any(isinstance(r.prompt, Tokens) for r in members) and not self.can_fix(application)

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
                    # By repr too, as equal dicts may have their keys in another order.
                    if prompt is not request.prompt and (
                        prompt != request.prompt or repr(prompt) != repr(request.prompt)
                    ):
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
            kindest = replace(self._options, num_blocks=None, replicas=1)
            rates = {options: hit_rate(jobs, options) for options in {self._options, kindest}} if jobs else {}
            self._measured[fixes] = (rates.get(self._options), rates.get(kindest))
        return self._measured[fixes]

    def _fixed_jobs(self, changed: Mapping[int, Request]) -> list[Job] | None:
        prompts = {
            p.index: p for p in self._encoder.encode_all(list(changed.values())) if isinstance(p, TokenizedRequest)
        }
        if len(prompts) < len(changed):
            return None
        try:
            return [
                self._maker.of(prompts[job.prompt.index], job.conversation) if job.prompt.index in prompts else job
                for job in self._jobs
            ]
        except RequestError:
            return None
