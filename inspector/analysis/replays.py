"""The same requests on other servers, for the capacity curve and for fixes that change no prompt."""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from engine.errors import RequestError
from inspector.analysis.finding import Finding, with_figures, worth_telling
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.miss_report import MissReport
from inspector.simulation.deployment import Deployment
from inspector.simulation.jobs import Job, JobMaker
from inspector.simulation.replay import Totals, totals


class Replays:
    def __init__(self, reports: Sequence[MissReport], jobs: Sequence[Job], deployment: Deployment) -> None:
        """Both lists have one entry for each request, in order of arrival."""
        self.reports, self.jobs, self.deployment = reports, jobs, deployment
        self._totals: dict[Deployment, Totals] = {}

    @cached_property
    def now(self) -> Totals:
        rows = ((r.prompt_tokens, r.cached_tokens, r.recomputed_tokens, r.preemptions) for r in self.reports)
        pricing = self.deployment.pricing
        cost = sum(pricing.cost(r.prompt.request, r.counts) for r in self.reports) if pricing else 0.0
        return replace(Totals(*map(sum, zip(*rows, strict=True))), cost=cost)

    def know_now(self) -> None:
        """The reports came from a replay, so it need not be made again."""
        self._totals[self.deployment] = self.now

    def on(self, deployment: Deployment) -> Totals:
        """It must have the same block size, and room for every request."""
        if deployment not in self._totals:
            self._totals[deployment] = totals(self.jobs, deployment)
        return self._totals[deployment]

    def on_any(self, deployment: Deployment) -> Totals | None:
        """The prompts are hashed again. None if one of them would be refused."""
        if deployment not in self._totals:
            maker = JobMaker(deployment)
            try:
                jobs = [maker.of(job.prompt, job.conversation) for job in self.jobs]
            except RequestError:
                return None
            self._totals[deployment] = totals(jobs, deployment)
        return self._totals[deployment]

    def lost_between_models(self) -> int:
        """The tokens that would also hit if all the log's model names and adapters were one model."""
        if len({(job.prompt.model, job.prompt.request.adapter) for job in self.jobs}) < 2:
            return 0
        maker = JobMaker(self.deployment)
        prompts = (replace(j.prompt, model="", request=replace(j.prompt.request, adapter=None)) for j in self.jobs)
        jobs = [maker.of(prompt, job.conversation) for prompt, job in zip(prompts, self.jobs, strict=True)]
        return max(self.on(self.deployment).computed - totals(jobs, self.deployment).computed, 0)

    def losses(self, *causes: Cause, among: Sequence[MissReport] | None = None) -> dict[int, int]:
        """The tokens that these causes cost each request. Empty if that is too little for a finding."""
        among = self.reports if among is None else among
        found: dict[int, int] = {}
        for report in among:
            for cause, tokens in report.cache_losses:
                if cause in causes:
                    found[report.index] = found.get(report.index, 0) + tokens
        is_worth = found and worth_telling(found, sum(r.prompt_tokens for r in among), self.now.prompt_tokens)
        return found if is_worth else {}

    def with_fix(self, finding: Finding, advice: str, after: Totals) -> Finding:
        return with_figures(replace(finding, cause=replace(finding.cause, advice=advice)), self.now, after)
