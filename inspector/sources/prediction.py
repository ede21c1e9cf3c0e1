"""Runs a predictor for a dashboard, and tells what it does as events. `watch` and the proxy use it for any cache."""

import time

from engine import events as ev
from inspector.diagnosis.memory import FOR_A_STREAM
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, CacheSetup, EventSink, Finished, Outcome
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.source import Origin, ready_for


class Prediction:
    def __init__(self, setup: CacheSetup, model: str, origin: Origin, tokens_per_id: int = 1) -> None:
        self.events: list[ev.Event] = [ready_for(setup, model, origin, tokens_per_id)]
        self.predictor = setup.predictor(self._take, FOR_A_STREAM, EventSink(self.events.append, model))
        self.setup, self._model, self._steps = setup, model, 0
        # By index, the events that will tell of a request's end.
        self._endings: dict[int, tuple[ev.Event, ...]] = {}

    def receive(self) -> list[ev.Batch]:
        batches = [ev.Batch(time.time(), self._steps, tuple(self.events))] if self.events else []
        self.events.clear()
        return batches

    def queue(self, prompt: TokenizedRequest) -> str:
        """Gives it a row. Returns why the cache refuses it, if it does; the caller then tells of its end."""
        self.events.append(prompt.queued(self._model))
        return self.setup.refusal(prompt.num_tokens)

    def keyed(self, prompt: TokenizedRequest, *ending: ev.Event) -> KeyedRequest:
        """As the predictor takes it. `ending` is told once the predictor has ended it."""
        if ending:
            self._endings[prompt.index] = ending
        return KeyedRequest(prompt, total_tokens=prompt.num_tokens)

    def _take(self, outcome: Outcome) -> None:
        if isinstance(outcome, Admitted):
            self._steps += 1
            index = outcome.keyed.prompt.index
            details = outcome.choice, outcome.call, outcome.offload_tokens
            self.events.append(ev.RequestAdmitted(index, outcome.counts.read, 0.0, *details))
        elif isinstance(outcome, Finished):
            self.events += self._endings.pop(outcome.keyed.prompt.index)
