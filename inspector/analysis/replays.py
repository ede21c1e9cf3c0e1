"""The same requests on other servers, for the capacity curve and for fixes that change no prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.finding import Finding, with_figures, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.reports import Reports
from inspector.diagnosis.cause import Cause
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Totals, totals
from inspector.predict.keys import KeyedRequest
from inspector.runtime.progress import Meter, Progress, quiet
from inspector.runtime.spool import Portable, Spool, spooled
from inspector.runtime.workers import Workers

# A pass over all jobs. It may run in another process.
Pass = Callable[[Iterable[KeyedRequest]], Any]


class _Metered(Struct, frozen=True):
    """Unlike a generator, it can be read as often as its jobs can."""

    keyed_requests: Iterable[KeyedRequest]
    count: int
    progress: Progress

    def __iter__(self) -> Iterator[KeyedRequest]:
        return Meter(self.progress, "Trying another cache").over(self.keyed_requests, self.count)


class Replays:
    def __init__(
        self,
        reports: Reports,
        keyed_requests: Sequence[KeyedRequest],
        deployment: Deployment,
        workers: Workers | None = None,
        progress: Progress = quiet,
    ) -> None:
        """`keyed_requests` and `reports.arrived` have one entry for each request, in order of arrival."""
        self.reports, self.tally, self.now = reports.arrived, reports.tally, reports.tally.totals
        self.keyed_requests, self.deployment = keyed_requests, deployment
        self._workers, self._progress = workers or Workers(), progress
        self._totals: dict[Deployment, Totals] = {}

    @property
    def is_long(self) -> bool:
        return isinstance(self.keyed_requests, Spool)

    def reuse_own_totals(self) -> None:
        """For reports that came from a replay on this deployment, which then need not be made again."""
        self._totals[self.deployment] = self.now

    def on(self, deployment: Deployment) -> Totals:
        """It must have room for every request."""
        self.prepare([deployment])
        return self._totals[deployment]

    def prepare(self, deployments: Iterable[Deployment]) -> None:
        """Replays on them side by side, for `on`."""
        new = [deployment for deployment in dict.fromkeys(deployments) if deployment not in self._totals]
        self._totals.update(zip(new, self.run([partial(totals, deployment=one) for one in new]), strict=True))

    def run(self, passes: Sequence[Pass]) -> Iterator[Any]:
        """Their results, in order."""
        rules = self.deployment.cache.slots
        if len(passes) > 1 and self._workers.running and not (rules and rules.reuse):
            meter = Meter(self._progress, "Trying other caches", "replays")
            return meter.over(self._workers.map(partial(_run, self._portable), passes), len(passes))
        return (one(self.metered(self.keyed_requests)) for one in passes)

    def metered(self, keyed_requests: Iterable[KeyedRequest]) -> Iterable[KeyedRequest]:
        return _Metered(keyed_requests, len(self.keyed_requests), self._progress) if self.is_long else keyed_requests

    def on_any(self, deployment: Deployment) -> Totals | None:
        """None if a prompt would be refused there."""
        fitting, longest = deployment.cache.fitting, self.tally.longest_prompt
        if fitting(longest) < longest:
            return None
        if deployment not in self._totals:
            keyed_requests = (replace(keyed, total_tokens=fitting(keyed.total_tokens)) for keyed in self.keyed_requests)
            self._totals[deployment] = totals(self.metered(keyed_requests), deployment)
        return self._totals[deployment]

    def losses(self, *causes: Cause) -> Losses:
        """The tokens that these causes cost each request. Empty if that is too little for a finding."""
        found = Losses.total(self.tally.cache_losses.get(cause, Losses()) for cause in causes)
        return found if worth_telling(found, self.now.prompt_tokens, self.now.prompt_tokens) else Losses()

    def losses_by_application(self, cause: Cause) -> Iterator[tuple[int, Losses]]:
        """Of those for which it is enough for a finding."""
        tally, found = self.tally, dict[int, Losses]()
        for index, tokens in tally.cache_losses.get(cause, Losses()).items():
            application = tally.application_of(index) or 0
            (found.get(application) or found.setdefault(application, Losses())).add(index, tokens)
        for application, losses in found.items():
            if worth_telling(losses, tally.application_tokens[application], self.now.prompt_tokens):
                yield application, losses

    def with_fix(self, finding: Finding, advice: str, after: Totals) -> Finding:
        other = next((deployment for deployment, known in self._totals.items() if known is after), None)
        return with_figures(replace(finding.with_advice(advice), deployment=other), self.now, after)

    @cached_property
    def _portable(self) -> Portable:
        return (
            self.keyed_requests
            if isinstance(self.keyed_requests, Spool)
            else spooled(map(KeyedRequest.without_text, self.keyed_requests))
        ).portable


def _run(keyed_requests: Portable, one: Pass) -> Any:
    return one(keyed_requests)
