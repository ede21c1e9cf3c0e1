"""What a session can send prompts to: the embedded engine, or its cache alone."""

from typing import Protocol

from engine import events as ev
from engine.cache.keys import pack
from engine.cache.kinds import VLLM, CacheKind
from engine.cache.spec import CacheSpec
from engine.commands import Cancel, Clear, Command, Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import UserError
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.clock import LoggedClock
from inspector.sources.simulated import SimulatedCache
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

    def end_by(self, logged_time: float | None) -> None:
        """The model decides when a reply ends."""

    def cancel(self, request: int) -> None:
        self._send(Cancel(request))

    def clear(self) -> None:
        self._send(Clear())


class CacheOnly:
    """The cache with no model behind it. Requests begin and end as in `analyze`, with their logged replies."""

    has_model = False

    def __init__(self, config: EngineConfig, kind: CacheKind = VLLM, trace_block_size: int | None = None) -> None:
        self.config = config
        self._kind, self._tokens_per_id = kind, trace_block_size or 1
        self._clock = LoggedClock[TokenizedRequest]()
        self._cache: SimulatedCache | None = None

    @property
    def cache(self) -> SimulatedCache:
        assert self._cache is not None
        return self._cache

    def start(self) -> None:
        spec = CacheSpec(self.config.block_size, self.config.num_blocks, self._kind)
        self._cache = SimulatedCache(self.config.model, SIMULATED_DEVICE, spec, self._tokens_per_id)

    def receive(self) -> list[ev.Batch]:
        return self._cache.receive() if self._cache else []

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        return prompt.queued(self.config.model)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        self.end_by(prompt.request.time)
        if self.cache.queue(prompt):
            self.cache.begin(prompt.index)
            self._clock.start(prompt.request, prompt)
        self.end_by(prompt.request.time)

    def end_by(self, logged_time: float | None) -> None:
        for prompt in self._clock.ended_by(logged_time):
            self.cache.end(prompt)

    def cancel(self, request: int) -> None:
        raise UserError("With no model, a request ends when its log says so.")

    def clear(self) -> None:
        self.cache.clear()


Backend = Embedded | CacheOnly
