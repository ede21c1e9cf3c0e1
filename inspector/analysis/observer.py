"""Takes what a cache did, in order, and says why each uncached token missed. Logs and dashboards both feed it."""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from inspector.diagnosis.diagnoser import NOT_COMPARED, Diagnoser
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.steady_causes import SteadyCauses
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged, CacheSetup, Finished, Outcome
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest


class Observer:
    def __init__(self, setup: CacheSetup, encoder: Encoder, memory: Memory, steady: SteadyCauses | None = None) -> None:
        self.evicted_blocks = 0
        self._diagnoser = Diagnoser(encoder, memory, steady)
        self._new_attributor = partial(setup.attributor, memory, encoder.notes)
        self._attributor = self._new_attributor()

    @property
    def has_forgotten(self) -> bool:
        return self._diagnoser.has_forgotten or self._attributor.has_forgotten

    def admitted(self, admitted: Admitted, *, compare: bool = True) -> MissReport:
        """Without `compare`, its text is passed over, which saves nearly all the time. Evictions are still traced."""
        keyed = admitted.keyed
        has_tokens = compare and keyed.prompt.num_tokens
        diagnosis = self._diagnoser.observe(keyed.prompt, keyed.known_ids) if has_tokens else NOT_COMPARED
        report = self._attributor.report(admitted, diagnosis)
        return report if admitted.ttft_ms is None else replace(report, ttft_ms=admitted.ttft_ms)

    def finished(self, prompt: TokenizedRequest) -> None:
        """Its reply is known now, and later prompts may repeat it."""
        self._diagnoser.add_reply(prompt)

    def changed(self, change: BlocksChanged) -> None:
        self._attributor.note(change)
        if change.eviction and not change.eviction.cleared:
            self.evicted_blocks += len(change.names)

    def forget_evictions(self) -> None:
        """For when events were lost, and blocks may have come and gone since."""
        self._attributor = self._new_attributor()

    def reports(self, outcomes: Iterable[Outcome]) -> Iterator[tuple[KeyedRequest, MissReport]]:
        """Each request with its report once it has ended, in order of arrival."""
        running, ended, due = dict[int, MissReport](), dict[int, KeyedRequest](), 0
        for outcome in outcomes:
            if isinstance(outcome, Admitted):
                running[outcome.arrival] = self.admitted(outcome)
            elif isinstance(outcome, Finished):
                self.finished(outcome.keyed.prompt)
                ended[at := outcome.arrival] = outcome.keyed
                if outcome.preemptions:
                    again = outcome.recomputed_tokens
                    running[at] = replace(running[at], preemptions=outcome.preemptions, recomputed_tokens=again)
                while due in ended:
                    yield ended.pop(due), running.pop(due)
                    due += 1
            else:
                self.changed(outcome)
