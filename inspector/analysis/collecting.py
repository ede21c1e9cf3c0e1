"""Takes a replay's outcomes through the attributor, and keeps the reports in memory or on disk."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from inspector.analysis.reports import Reports
from inspector.analysis.tally import Tally
from inspector.analysis.text_losses import TextLosses
from inspector.diagnosis.attributor import MissAttributor
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.diagnosis.miss_report import Eviction, MissReport
from inspector.logs.store import StoredRequests
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Admitted, Cleared, Finished, Outcome, Stored
from inspector.predict.keys import KeyedRequest
from inspector.prompts.encoder import Encoder
from inspector.runtime.spool import Spool

_TALLIED_AT_ONCE = 128
# A timing side channel is looked for among so many requests of a long log.
MOST_WITH_USERS = 2000


class Attributed:
    """Yields each request with its report once it has ended, in order of arrival."""

    def __init__(self, outcomes: Iterable[Outcome], attributor: MissAttributor, block_size: int) -> None:
        self._outcomes, self._attributor, self._block_size = outcomes, attributor, block_size
        self.evictions = 0

    def __iter__(self) -> Iterator[tuple[KeyedRequest, MissReport]]:
        attributor, running, ended, due = self._attributor, dict[int, MissReport](), dict[int, KeyedRequest](), 0
        for outcome in self._outcomes:
            if isinstance(outcome, Admitted):
                keyed = outcome.keyed
                report = attributor.admitted(
                    keyed.prompt,
                    keyed.keys(self._block_size),
                    outcome.cached_tokens,
                    outcome.replica,
                    choice=outcome.choice,
                    known_ids=keyed.known_ids,
                )
                running[outcome.arrival] = (
                    report if outcome.ttft_ms is None else replace(report, ttft_ms=outcome.ttft_ms)
                )
            elif isinstance(outcome, Finished):
                attributor.finished(outcome.keyed.prompt)
                ended[at := outcome.arrival] = outcome.keyed
                if outcome.preemptions:
                    again = outcome.recomputed_tokens
                    running[at] = replace(running[at], preemptions=outcome.preemptions, recomputed_tokens=again)
                while due in ended:
                    yield ended.pop(due), running.pop(due)
                    due += 1
            elif isinstance(outcome, Stored):
                attributor.stored(outcome.names, outcome.replica)
            elif isinstance(outcome, Cleared):
                attributor.evicted(outcome.names, Eviction(None, cleared=True), outcome.replica)
            else:
                attributor.evicted(outcome.names, Eviction(outcome.by), outcome.replica)
                self.evictions += len(outcome.names)


class InMemory:
    def __init__(self, deployment: Deployment) -> None:
        self.keyed_requests: list[KeyedRequest] = []
        self._reports: list[MissReport] = []
        self._pricing = deployment.pricing

    def add(self, keyed: KeyedRequest, report: MissReport) -> None:
        self.keyed_requests.append(keyed)
        self._reports.append(report)

    def reports(self) -> Reports:
        return Reports.of(self._reports, self._pricing)

    @property
    def with_users(self) -> list[tuple[KeyedRequest, MissReport]]:
        return list(zip(self.keyed_requests, self._reports, strict=True))


class OnDisk:
    """Keeps the figures of each request, and none of its text."""

    def __init__(self, deployment: Deployment, requests: StoredRequests, encoder: Encoder, wanted: int | None) -> None:
        """The report of the index `wanted` is kept whole."""
        self.keyed_requests, self.text_losses = Spool[KeyedRequest](), TextLosses()
        self.with_users: list[tuple[KeyedRequest, MissReport]] = []
        self._reports, self._misses = Spool[MissReport](), Spool[MissReport]()
        self._tally, self._untallied = Tally(deployment.pricing), list[MissReport]()
        self._requests, self._encoder, self._wanted = requests, encoder, wanted
        self._whole: dict[int, MissReport] = {}
        self._bare_causes: dict[tuple[str, str], Cause] = {}

    def add(self, keyed: KeyedRequest, report: MissReport) -> None:
        request, told = keyed.prompt.request, report.diagnosis
        if request.index == self._wanted:
            self._whole[request.index] = report
        if request.user and len(self.with_users) < MOST_WITH_USERS:
            self.with_users.append((keyed, replace(report, diagnosis=replace(told, nearest=None, relative=None))))
        losses: tuple[Loss, ...] = ()
        self.text_losses.add(report)
        if told.losses:
            losses = tuple(Loss(self._bare(cause), tokens) for cause, tokens in told.losses)
        self.keyed_requests.append(keyed := keyed.without_text())
        diagnosis = Diagnosis(told.application, told.shared_tokens, None, None, losses)
        self._reports.append(report := replace(report, prompt=keyed.prompt, diagnosis=diagnosis))
        if report.leading_miss:
            self._misses.append(report)
        self._untallied.append(report)
        if len(self._untallied) >= _TALLIED_AT_ONCE:
            self._tally.add(self._untallied)
            self._untallied = []

    def reports(self) -> Reports:
        self._tally.add(self._untallied)
        requests, encoder = self._requests, self._encoder.for_fixes()
        return Reports(
            self._reports, self._tally, self._misses, lambda index: encoder.encode(requests.find(index)), self._whole
        )

    def _bare(self, cause: Cause) -> Cause:
        """Enough to tell which finding it is part of."""
        if (key := (cause.kind, cause.mechanism)) not in self._bare_causes:
            self._bare_causes[key] = Cause(cause.kind, "", "", "", mechanism=cause.mechanism)
        return self._bare_causes[key]
