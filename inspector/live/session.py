"""A live run without its screen: sends prompts to an engine, and folds what comes back."""

import heapq
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import msgspec

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.commands import Cancel, Clear, Command, Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import RequestError, UserError
from engine.text.chat import Chat
from inspector.live.player import IN_FLIGHT, Player
from inspector.live.view import HISTORY, CacheView
from inspector.logs.encoded import Encoded
from inspector.logs.encoder import Encoder
from inspector.logs.format_names import TITLES
from inspector.logs.request import Caveat, Hashes, Log, Request, Text
from inspector.wording import skipped_text


class Source(Protocol):
    def send(self, command: Command) -> None: ...

    def receive(self) -> list[ev.Batch]: ...


class Session:
    def __init__(
        self,
        source: Source,
        config: EngineConfig,
        encoder: Encoder,
        log: Log,
        *,
        max_tokens: int,
        interval: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.config = config
        self.encoder = encoder
        self.view = CacheView()
        self.player = Player(log.requests, interval)
        # What was sent under each id, to edit and resend.
        self.requests: dict[int, Request] = {}
        self._source = source
        self._max_tokens = max_tokens
        self._clock = clock
        # The bundled prompts stand for no server, so nothing about them is an estimate of one.
        self._own_log = bool(log.inputs)
        self._last_id = 0
        self._unacknowledged: set[int] = set()
        self._noted: set[Caveat] = set()
        self._start_error: str | None = None
        self._warnings: list[str] = []
        for given in log.inputs:
            self.view.notice(f"read {given.file} as {' and '.join(TITLES[name] for name in given.formats) or 'empty'}")
        if any(isinstance(request.prompt, Hashes) for request in log.requests):
            self._warnings.append(
                "A hash trace has no text, so the model runs made-up tokens that share what it shares."
            )
        for skip in log.skipped:
            self.view.notice(f"skipped {skip.place}: {skip.reason}")
        if log.skipped:
            self._warnings.append(skipped_text(log.skipped))

    @property
    def ready(self) -> bool:
        return self.view.info is not None and self.view.failure is None

    @property
    def estimated(self) -> bool:
        """Whether the prompts differ from what the log's server saw."""
        return self._own_log and self.encoder.notes.estimated

    def start(self) -> None:
        """Load the tokenizer, then the model. The first takes seconds once, so call this on a thread."""
        try:
            self.encoder.load()
            self._source.send(Start(self._sized(self.config) if self.config.fit_memory else self.config))
        except UserError as error:
            self._start_error = str(error)

    def tick(self) -> bool:
        """Fold what has arrived and play what is due. Returns whether anything changed."""
        changed = False
        if self._start_error and not self.view.failure:
            self._fold_own(ev.Failed(self._start_error))
            changed = True
        for batch in self._source.receive():
            self.view.apply(batch)
            changed |= bool(batch.events)
            for event in batch.events:
                if isinstance(event, ev.RequestQueued):
                    self._unacknowledged.discard(event.request)
                elif isinstance(event, ev.Snapshot):
                    self._unacknowledged.clear()
        if self.ready:
            active = self.view.active.values()
            awaiting = bool(self._unacknowledged) or any(prompt.ttft_ms is None for prompt in active)
            if request := self.player.next_due(self._clock(), len(active), awaiting):
                self.send(request)
                changed = True
        return changed

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def typed(self, text: str, salt: str | None) -> Request:
        """A user's message for a chat model, and raw text for any other."""
        chat = Chat(({"role": "user", "content": text},))
        return Request(chat if self.encoder.templates.own(chat) else Text(text), salt=salt)

    def send(self, request: Request) -> int:
        """Returns its id. One that cannot be sent still gets a row, with the reason."""
        self._last_id += 1
        number = self._last_id
        self.requests[number] = request
        self.requests.pop(number - 2 * HISTORY, None)
        try:
            self._source.send(self.encoder.encode(request).submit(number, self._sampling(request), self.config.model))
            self._unacknowledged.add(number)
        except RequestError as error:
            self._fold_own(
                ev.RequestQueued(number, (), request.salt), ev.RequestFinished(number, "refused", str(error))
            )
        for caveat in self.encoder.notes.counts.keys() - self._noted:
            self._noted.add(caveat)
            self.view.notice(caveat.text)
            if self._own_log:
                self._warnings.append(caveat.text)
        return number

    def cancel(self, request: int) -> None:
        self._source.send(Cancel(request))

    def clear(self) -> None:
        self._source.send(Clear())

    def _fold_own(self, *events: ev.Event) -> None:
        self.view.apply(ev.Batch(time.time(), self.view.step, events))

    def _sampling(self, request: Request) -> SamplingParams:
        given = {"max_tokens": self._max_tokens, **request.sampling}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        try:
            params = msgspec.convert(given, SamplingParams, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"Its sampling parameters are unusable: {error}.") from error
        return replace(params, max_tokens=min(params.max_tokens, self._max_tokens))

    def _sized(self, config: EngineConfig) -> EngineConfig:
        """Room for the log's largest prompts, all in flight at once."""
        # By characters, as tokenizing a long log would keep the viewer waiting.
        largest = heapq.nlargest(8, self.player.requests, key=lambda request: len(str(request.prompt)))
        lengths = [p.num_tokens for p in self.encoder.encode_all(largest) if isinstance(p, Encoded)]
        tokens = max(lengths, default=0) + self._max_tokens
        tokens = min(tokens, self.encoder.tokenizer.spec.context_length or tokens)
        return replace(config, num_blocks=max(config.num_blocks, IN_FLIGHT * blocks_for(tokens, config.block_size)))
