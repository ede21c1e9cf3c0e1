"""Sends prompts to a backend: the log's at its pace, and the user's own."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

import msgspec
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import matchable_blocks
from engine.config import EngineConfig, SamplingParams
from engine.errors import RequestError, UserError
from engine.text.chat import Chat
from engine.timing import demo_stretch
from inspector.config.settings import Settings
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.logs.demo_traffic import TOO_SHORT, stretched
from inspector.logs.format_names import TITLES
from inspector.logs.log import Log
from inspector.logs.notes import skipped_text
from inspector.logs.request import Caveat, Hashes, Request, Text
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.wording import WHOLE_WINDOWS, count
from inspector.sources.backends import Backend, CacheOnly
from inspector.sources.monitor import Monitor
from inspector.sources.player import Player
from inspector.view.attribution import keys_of
from inspector.view.preview import Preview
from inspector.view.source import ENGINE

IN_FLIGHT = 3


class Sender:
    def __init__(
        self,
        backend: Backend,
        encoder: Encoder,
        log: Log,
        *,
        max_tokens: int,
        interval: float,
        settings: Settings | None = None,
        clock: Callable[[], float] = time.monotonic,
        captions: Mapping[int, str] | None = None,
    ) -> None:
        """Each of `captions` begins a scene at that prompt, which waits for the scene before it to end."""
        decodes = backend.has_model or (not log.trace_block_size and all(map(encoder.can_tokenize, log.requests)))
        self.monitor = Monitor(encoder, decodes=decodes, memory=FOR_A_FILE, settings=settings)
        self.watched = self.monitor.open(backend.config.model, "prefix-inspect")
        self.watched.timeline.live.source = backend.source if isinstance(backend, CacheOnly) else ENGINE
        self.monitor.feeds.append(self)
        self._arrived: deque[ev.Batch] = deque()
        self.backend = backend
        self.player = Player(log.requests, interval)
        self._encoder = encoder
        self._max_tokens = max_tokens
        self._clock = clock
        self.captions = captions or {}
        # The bundled prompts stand for no server, so nothing about them is an estimate of one.
        self._own_log = bool(log.inputs)
        # A logged request keeps its number, and the user's own follow the log's last.
        self.next_index = max(log.indexes(), default=-1) + 1
        # The latest request sent, and the timeline's position then.
        self._last_sent: tuple[int, int] | None = None
        self._waiting: deque[Request] = deque()
        self._assumes = False
        self._start_error: str | None = None
        self._log: Log | None = log

    @property
    def estimated(self) -> bool:
        """Whether the prompts or the cache may differ from the log's server's."""
        return self._assumes or (self._own_log and self.watched.encoder.notes.estimated)

    @property
    def log_time(self) -> float | None:
        return self.player.log_time(self._clock())

    def assume(self, caveats: Iterable[Caveat]) -> None:
        """Tell the user what is uncertain about the simulated server."""
        for caveat in caveats:
            self.monitor.warn(caveat.text)
            self._assumes |= caveat.estimate

    def start(self) -> None:
        """Load the tokenizer, then the model. The first takes seconds once, so call this on a thread."""
        try:
            if self.watched.decodes or any(map(self._encoder.tokenizes, self.player.requests)):
                setup = self.backend.setup if isinstance(self.backend, CacheOnly) else self.watched.setup
                setup.encoder(self._encoder).load()
            if self.backend.config.fit_memory:
                self.backend.config = self._sized(self.backend.config)
            self.backend.start()
        except UserError as error:
            self._start_error = str(error)

    def trouble(self) -> None:
        """The engine's own failure is an event."""

    def pump(self) -> bool:
        # Announce the log here, not in `__init__`, as the recorder is attached later.
        if self._log:
            self._announce(self._log)
            self._log = None
        if not self._arrived:
            self._arrived.extend(batch for batch in self.backend.receive() if batch.events)
        if not self._arrived:
            return self._play()
        self.watched.stats.batches += 1
        self.monitor.add(self.watched, batch := self._arrived.popleft(), trusted=True)
        for text in self.watched.encoder.notes.take_new():
            self.monitor.notice(self.watched, text)
            if self._own_log:
                self.monitor.warn(text)
        for event in batch.events:
            if isinstance(event, ev.Ready):
                self._adapt_to(event)
        return True

    def _adapt_to(self, info: ev.Ready) -> None:
        if info.has_windows:
            self.monitor.warn(WHOLE_WINDOWS)
        if prefix := self.backend.config.demo_prefix:
            # The engine has grown the pool by the factor that the device needs.
            if (times := info.num_blocks // self.backend.config.num_blocks) > 1:
                self.player.requests = [stretched(request, times) for request in self.player.requests]
            elif demo_stretch(info, prefix) is None:
                self.monitor.warn(TOO_SHORT)

    def _play(self) -> bool:
        """Send the next prompt if it is due. Returns whether one was."""
        watched, live = self.watched, self.watched.timeline.live
        if self._start_error and not live.failure:
            self.monitor.tell(self.watched, ev.Failed(self._start_error))
        if not watched.ready or self._awaits_first_token():
            return False
        if self._waiting:
            self._submit(self._waiting.popleft())
        elif self._has_free_slot() and (request := self.player.next_due(self._clock())):
            self._submit(request)
            if self.player.finished:
                self.backend.end_by(math.inf)
        else:
            # Replies end at their own time, and not all at once as the next prompt comes.
            self.backend.end_by(self.log_time)
            return False
        return True

    def _awaits_first_token(self) -> bool:
        """One prefill runs at a time, so that a hit's first-token time does not include another prompt's miss."""
        live = self.watched.timeline.live
        if not (self.backend.has_model and self._last_sent):
            return False
        index, position = self._last_sent
        # Unless a snapshot has swallowed its events.
        unanswered = index not in live.prompts and position > live.restored_at
        return unanswered or any(live.prompts[at].ttft_ms is None for at in live.active)

    def _has_free_slot(self) -> bool:
        most = 1 if self.player.played in self.captions else IN_FLIGHT
        return not self.backend.has_model or len(self.watched.timeline.live.active) < most

    def typed(self, text: str, salt: str | None) -> Request:
        """A user's message for a chat model, and raw text for any other."""
        chat = Chat(({"role": "user", "content": text},))
        if not self.watched.setup.facts.is_own_server:
            # A provider's rules and prices go by the model.
            return Request(chat, salt=salt, model=self.player.requests[-1].model)
        return Request(chat if self._encoder.templates.model_template(chat) else Text(text), salt=salt)

    def send(self, request: Request, *, wait: bool = False) -> int:
        """One of the user's own. Returns its number. With `wait`, it goes once what is running has its first token."""
        request = replace(self._as_users(request), index=self.next_index, duration=None)
        self.next_index += 1
        self._waiting.append(request) if wait else self._submit(request)
        return request.index

    def _submit(self, request: Request) -> None:
        """One that cannot be sent still gets a row, with the reason."""
        self._last_sent, request = (request.index, self.watched.timeline.end), self._as_sent(request)
        try:
            prompt, sampling = self.watched.encoder.encode(request), self._sampling(request)
        except RequestError as error:
            self.monitor.expect(self.watched, TokenizedRequest.empty(request))
            queued = ev.RequestQueued(request.index, b"", request.salt)
            self.monitor.tell(self.watched, queued, ev.RequestFinished(request.index, "refused", str(error)))
        else:
            self.monitor.expect(self.watched, prompt)
            self.backend.submit(prompt, sampling)

    def preview(self, request: Request) -> Preview:
        """What it would match if it were sent now. Raises RequestError for one that could not be."""
        live = self.watched.timeline.live
        assert live.info is not None
        prompt, size = (
            self.watched.encoder.for_fixes().encode(self._as_sent(self._as_users(request))),
            live.info.block_size,
        )
        queued = self.backend.queued(prompt)
        # A simulated cache can be asked. The engine's has only full attention, so its blocks tell.
        prediction = self.backend.prediction if isinstance(self.backend, CacheOnly) else None
        hit = prediction.predictor.would_hit(prediction.keyed(prompt)) if prediction else None
        most = matchable_blocks(queued.num_tokens, size) if hit is None else hit // size
        keys = list(islice(keys_of(queued, live.info), most))
        preview = Preview.of(queued.num_tokens, size, keys, live.pool, live.spec.full_group)
        # A hosted cache's hit is in its provider's tokens, which may be more than ours.
        cached = preview.cached_tokens if hit is None else min(hit, queued.num_tokens)
        return replace(preview, cached_tokens=cached, token_ids=queued.token_ids)

    def _as_users(self, request: Request) -> Request:
        """A logged request that the user sends again is a new call, with no usage yet."""
        facts = self.watched.setup.facts
        if facts.why_unpredicted:
            raise RequestError(f"{facts.why_unpredicted}, so no prompt can be tried here.")
        # On a hosted cache, its logged time would make it parallel to itself.
        return replace(request.without_usage(), time=request.time if facts.is_own_server else None)

    def _as_sent(self, request: Request) -> Request:
        return replace(request, output=None, duration=None) if self.backend.has_model else request

    def _announce(self, log: Log) -> None:
        for given in log.inputs:
            formats = " and ".join(TITLES[name] for name in given.formats)
            self.monitor.notice(self.watched, f"read {given.file} as {formats or 'empty'}")
        if self.backend.has_model and any(isinstance(request.prompt, Hashes) for request in log.requests):
            self.monitor.warn("A hash trace has no text, so the model runs made-up tokens that share what it shares.")
        for skip in log.skipped:
            self.monitor.notice(self.watched, f"skipped {skip.place}: {skip.reason}")
        if log.skipped:
            self.monitor.warn(skipped_text(log.skipped, log.num_skipped))
        if log.promptless:
            self.monitor.warn(f"The log has no prompt for {count(len(log.promptless), 'request')}, so none is sent.")

    def _sampling(self, request: Request) -> SamplingParams:
        given = {"max_tokens": self._max_tokens, **(request.sampling if self.backend.has_model else {})}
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
        lengths = [p.num_tokens for p in self._encoder.encode_all(largest) if isinstance(p, TokenizedRequest)]
        tokens = max(lengths, default=0) + self._max_tokens
        if self.backend.has_model:
            tokens = min(tokens, self._encoder.tokenizer.spec.context_length or tokens)
        return replace(config, num_blocks=max(config.num_blocks, IN_FLIGHT * self.backend.blocks_needed(tokens)))
