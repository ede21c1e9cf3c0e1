"""What a session can send prompts to: the embedded engine, or its cache alone."""

import math
from typing import Protocol

from engine import events as ev
from engine.cache.keys import blocks_for, pack
from engine.cache.spec import CacheSpec
from engine.commands import Cancel, Clear, Command, Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import RequestError, UserError
from inspector.logs.request import TYPED
from inspector.predict.blocks.clock import make_clock
from inspector.predict.blocks.deployment import Deployment
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.simulated import Simulated, SimulatedCache
from inspector.view.source import SIMULATED_DEVICE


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

    def end_by(self, logged_time: float) -> None:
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
        self, config: EngineConfig, deployment: Deployment | None = None, trace_block_size: int | None = None
    ) -> None:
        """A pool with no size gets the config's, as a dashboard can show only so many blocks."""
        self.config = config
        self._deployment = deployment or Deployment(CacheSpec(config.block_size))
        self._tokens_per_id = trace_block_size or 1
        self._clock = make_clock(self._finished, self._deployment.step_ms)
        self._cache: SimulatedCache | None = None

    @property
    def cache(self) -> SimulatedCache:
        assert self._cache is not None
        return self._cache

    def start(self) -> None:
        deployment = self._deployment
        if not (deployment.cache.num_blocks or deployment.cache.slots):
            deployment = deployment.with_blocks(self.config.num_blocks)
        self._cache = SimulatedCache(self.config.model, SIMULATED_DEVICE, deployment, self._tokens_per_id)

    def receive(self) -> list[ev.Batch]:
        return self._cache.receive() if self._cache else []

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        return prompt.queued(self.config.model)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        if (time := prompt.request.time) is not None:
            self.end_by(time)
        try:
            sequence = self.cache.queue(prompt)
        except RequestError as error:
            self.cache.events.append(ev.RequestFinished(prompt.index, "refused", str(error)))
        else:
            self.cache.answer(sequence, prompt, ev.RequestFinished(prompt.index, "stop"))
            self._clock.send(sequence)
        if prompt.request.place == TYPED and self._deployment.step_ms:
            # A typed prompt has no next arrival to move the clock on.
            self.end_by(math.inf)

    def end_by(self, logged_time: float) -> None:
        self._clock.run_until(logged_time)

    def blocks_needed(self, num_tokens: int) -> int:
        return self._deployment.cache.blocks_needed(num_tokens)

    def _finished(self, sequence: Simulated) -> None:
        self.cache.finished(sequence)

    def cancel(self, request: int) -> None:
        raise UserError("With no model, a request ends when its log says so.")

    def clear(self) -> None:
        self.cache.clear()


Backend = Embedded | CacheOnly
