"""What a dashboard can send prompts to: the embedded engine, or its cache alone."""

import math
from typing import Protocol

from engine import events as ev
from engine.cache.keys import blocks_for, pack
from engine.cache.spec import CacheSpec
from engine.commands import Cancel, Clear, Command, Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import UserError
from inspector.logs.request import TYPED
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import send
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.prediction import Prediction
from inspector.view.source import ready_for, source_of, with_a_size


class Channel(Protocol):
    def send(self, command: Command) -> None: ...

    def receive(self) -> list[ev.Batch]: ...


class Embedded:
    """The real model, which generates its own replies."""

    has_model = True

    def __init__(self, channel: Channel, config: EngineConfig) -> None:
        self.config = config
        self.receive = channel.receive
        self._send = channel.send

    def start(self) -> None:
        self._send(Start(self.config))

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        """The event that this prompt would come back as."""
        submit = prompt.submit(SamplingParams(), self.config.model)
        return ev.RequestQueued(prompt.index, pack(submit.token_ids), submit.salt or None, submit.namespace)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        self._send(prompt.submit(sampling, self.config.model))

    def end_by(self, logged_time: float | None) -> None:
        """The model decides when a reply ends."""

    def blocks_needed(self, num_tokens: int) -> int:
        return blocks_for(num_tokens, self.config.block_size)

    def cancel(self, request: int) -> None:
        self._send(Cancel(request))

    def clear(self) -> None:
        self._send(Clear())


class CacheOnly:
    """The cache with no model behind it. Requests begin and end as in `analyze`, with their logged replies."""

    has_model = False

    def __init__(
        self, config: EngineConfig, setup: CacheSetup | None = None, trace_block_size: int | None = None
    ) -> None:
        """A pool with no size gets the config's."""
        self.config = config
        self.setup = setup or Deployment(CacheSpec(config.block_size))
        # Known before it starts, so that the first frame is of the right screen.
        self.source = source_of(ready_for(self.setup, config.model, "simulation", 1))
        self._tokens_per_id = trace_block_size or 1
        self._prediction: Prediction | None = None

    @property
    def prediction(self) -> Prediction:
        assert self._prediction is not None
        return self._prediction

    def start(self) -> None:
        setup = with_a_size(self.setup, self.config.num_blocks)
        self._prediction = Prediction(setup, self.config.model, "simulation", self._tokens_per_id)

    def receive(self) -> list[ev.Batch]:
        return self._prediction.receive() if self._prediction else []

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        return prompt.queued(self.config.model)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        prediction, request = self.prediction, prompt.request
        # What ended before it came is shown before its row.
        self.end_by(request.time)
        if refusal := prediction.queue(prompt):
            prediction.events.append(ev.RequestFinished(prompt.index, "refused", refusal))
        else:
            send(prediction.predictor, prediction.keyed(prompt, ev.RequestFinished(prompt.index, "stop")))
        # A typed prompt has no next arrival to move a step clock on.
        is_stepped = isinstance(self.setup, Deployment) and self.setup.step_ms
        self.end_by(math.inf if request.place == TYPED and is_stepped else request.time)

    def end_by(self, logged_time: float | None) -> None:
        if logged_time is not None:
            self.prediction.predictor.run_until(logged_time)

    def blocks_needed(self, num_tokens: int) -> int:
        return self.setup.cache.blocks_needed(num_tokens) if isinstance(self.setup, Deployment) else 0

    def cancel(self, request: int) -> None:
        raise UserError("With no model, a request ends when its log says so.")

    def clear(self) -> None:
        if not self.prediction.setup.facts.is_own_server:
            raise UserError("No provider lets a client clear its cache.")
        self.prediction.predictor.clear()


Backend = Embedded | CacheOnly
