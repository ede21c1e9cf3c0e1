"""The proxy's feed: each request is predicted, and set beside what the server then reports.

Requests run on the clock that `analyze` replays the log with, so both get the same results. That clock needs to know
how long each running reply is, so a prediction waits a moment for the requests that it overlaps.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from engine import events as ev
from engine.errors import RequestError, UserError
from inspector.logs.formats.table import read_record
from inspector.logs.request import Request
from inspector.logs.times import span
from inspector.predict.blocks.clock import LoggedClock, begin_time
from inspector.predict.blocks.deployment import Deployment
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.monitor import Monitor
from inspector.sources.proxy.exchange import Exchange, Record
from inspector.sources.proxy.relay import Relay
from inspector.sources.proxy.upstream_events import UpstreamEvents
from inspector.sources.simulated import Simulated, SimulatedCache
from inspector.view.source import PROXY, PROXY_DEVICE

# How long a prediction waits for the answer to an earlier request. After that, the earlier one is taken as accepted,
# and its reply takes no blocks until it ends.
_PATIENCE_SECONDS = 2.0
# A server sends its events from another thread, so a request's last ones can come just after its reply.
_EVENT_LAG_SECONDS = 0.1
_BATCHES_AT_ONCE = 100
_LLAMA_SERVER = "The replies are llama-server's, and its cache follows other rules. Pass --cache llama.cpp."


class Inspection:
    def __init__(self, monitor: Monitor, relay: Relay, upstream: str, url: str, deployment: Deployment) -> None:
        self.watched = monitor.open(upstream, "proxy")
        self.watched.timeline.live.source = PROXY
        # The prompts that have ended, for whoever prints them.
        self.ended: deque[int] = deque(maxlen=10_000)
        self._monitor, self._relay, self._url = monitor, relay, url
        self._cache = SimulatedCache(monitor.encoder.options.model_name, PROXY_DEVICE, deployment)
        self._clock = LoggedClock(self._finished)
        self._expects_llama_server = deployment.cache.slots is not None
        # The exchanges whose answer has not been taken in, oldest first; and those of them that the clock has.
        self._open: dict[Exchange, None] = {}
        self._expected: set[Exchange] = set()
        self._prompts: dict[Exchange, list[tuple[TokenizedRequest, Simulated]]] = {}
        # Prompts larger than our cache, by index. Their rows end when the server has answered, which may say why.
        self._too_large: dict[Exchange, dict[int, str]] = {}
        self._unloadable: str | None = None
        self._upstream_events: UpstreamEvents | None = None
        self._loading = threading.Thread(target=self._load, daemon=True)
        self._loading.start()
        monitor.feeds.append(self)

    @property
    def loading(self) -> bool:
        return self._loading.is_alive()

    def follow(self, upstream: str) -> UpstreamEvents:
        """Join the server's own events and metrics to the requests."""

        def on_load(load: ev.ServerLoad) -> None:
            if load != self.watched.timeline.live.load:
                self._cache.events.append(load)

        self._upstream_events = UpstreamEvents(upstream, self._monitor.encoder, on_load)
        if self._upstream_events.why_not:
            self._monitor.notice(self.watched, f"no real blocks: {self._upstream_events.why_not}")
        return self._upstream_events

    def trouble(self) -> str | None:
        if not self._relay.running:
            return "The proxy has stopped, and passes no requests. Start it again."
        waiting = f"No request yet. Give your client {self._url}/v1 as its base URL."
        return next(self.shortfalls(), None if self._relay.num_requests else waiting)

    def shortfalls(self) -> Iterator[str]:
        if self._unloadable:
            yield f"Requests pass and are logged, but are not inspected. {self._unloadable}"
        if skipped := self._relay.uninspected:
            yield f"{skipped:,} requests came too fast to inspect, so predictions may be low. All are logged."

    def pump(self) -> bool:
        while self._relay.warnings:
            self._monitor.warn(self._relay.warnings.popleft())
        if self.loading:
            return False
        if self._unloadable:
            self._relay.steps.clear()
        # The server's events come first, as a reply is joined to those that have arrived.
        has_events = False
        for _ in range(_BATCHES_AT_ONCE):
            if not (self._upstream_events and self._upstream_events.pump()):
                break
            has_events = True
        if self._upstream_events and not self._relay.steps:
            self._upstream_events.advance(time.time() - _PATIENCE_SECONDS)
        busy = self._clock.tick(self._known_until()) or self._take_step() or has_events
        for batch in self._cache.receive():
            self.watched.stats.batches += 1
            self._monitor.add(self.watched, batch, trusted=True)
        return busy

    def _load(self) -> None:
        try:
            self._monitor.encoder.load()
        except UserError as error:
            self._unloadable = str(error)
            self._monitor.warn(next(self.shortfalls()))

    def _known_until(self) -> float:
        """The time up to which no open exchange can change what happened. It gives the clock those that have begun."""
        # What the relay has yet to hand over happened no earlier than this.
        known = self._relay.steps[0][0].time if self._relay.steps else math.inf
        for exchange in self._open:
            if exchange.time > known:
                break
            overdue = exchange.answered is None and time.monotonic() - exchange.seen_at > _PATIENCE_SECONDS
            # A request that the server refuses must not touch the cache, so it waits for a sign of the answer.
            streams = exchange.ttft_ms is not None and not exchange.asks_for_ids
            holds_up_others = overdue and exchange.index + exchange.num_prompts < self._relay.num_requests
            if exchange not in self._expected and (streams or holds_up_others):
                self._expect(exchange)
            if not overdue or exchange not in self._expected:
                begun = (sequence.request for _, sequence in self._prompts.get(exchange, ()))
                known = min(known, max(map(begin_time, begun), default=exchange.time) if streams else exchange.time)
        return known

    def _take_step(self) -> bool:
        if not self._relay.steps:
            return False
        exchange, ends = self._relay.steps[0]
        if (
            ends
            and self._upstream_events
            and self._upstream_events.endpoints
            and exchange.since_answer < _EVENT_LAG_SECONDS
        ):
            return False
        self._relay.steps.popleft()
        if ends:
            self._answer(exchange)
        else:
            self._open[exchange] = None
            if exchange.after_clear:
                self._cache.clear()
            # Its row shows at once, unless the reply is to bring the server's own token ids.
            if not exchange.asks_for_ids:
                self._queue(exchange, exchange.request)
        return True

    def _queue(self, exchange: Exchange, record: Record) -> None:
        prompts = self._prompts[exchange] = []
        try:
            requests = read_record(record, None)[1]
        except RequestError as error:
            self._cannot_inspect(exchange.index, error)
            return
        for index, request in enumerate(requests, exchange.index):
            try:
                prompt = self._encode(request := replace(request, index=index))
            except RequestError as error:
                self._monitor.expect(self.watched, TokenizedRequest.empty(request))
                self._cannot_inspect(index, error)
                continue
            self._monitor.expect(self.watched, prompt)
            try:
                prompts.append((prompt, self._cache.queue(prompt)))
            except RequestError as error:
                self._too_large.setdefault(exchange, {})[index] = str(error)

    def _expect(self, exchange: Exchange) -> None:
        if exchange not in self._prompts:
            self._queue(exchange, exchange.request)
        self._expected.add(exchange)
        for _, sequence in self._prompts[exchange]:
            sequence.request = replace(sequence.request, ttft=span(exchange.ttft_ms), duration=None)
            self._clock.expect(sequence)

    def _answer(self, exchange: Exchange) -> None:
        record = exchange.answered or {}
        if exchange not in self._prompts:
            self._queue(exchange, exchange.request if exchange.refusal else record)
        reason: ev.FinishReason = (
            "stop" if "broke_off" not in record else "cancelled" if exchange.cancelled else "error"
        )
        for index, ours in self._too_large.pop(exchange, {}).items():
            self._cache.events.append(ev.RequestFinished(index, "refused", exchange.refusal or ours))
            self.ended.append(index)
        for prompt, sequence in self._prompts.pop(exchange):
            if exchange.refusal:
                self._clock.abort(sequence)
                self._cache.events.append(ev.RequestFinished(prompt.index, "refused", exchange.refusal))
                self.ended.append(prompt.index)
                continue
            request = (prompt := self._with_reply(prompt, exchange, record)).request
            counts = (request.reported_cached_tokens, request.reported_prompt_tokens)
            reported = ev.RequestReported(prompt.index, *counts, record.get("ttft_ms"))
            reported = self._upstream_events.joined(prompt, reported) if self._upstream_events else reported
            self._monitor.answer(self.watched, prompt)
            ending = ev.RequestFinished(prompt.index, reason, record.get("broke_off", ""))
            self._cache.answer(sequence, prompt, reported, ending)
            (self._clock.expect_end if exchange in self._expected else self._clock.expect)(sequence)
            if request.from_llama_server and not self._expects_llama_server:
                self._expects_llama_server = True
                self._monitor.warn(_LLAMA_SERVER)
        del self._open[exchange]
        self._expected.discard(exchange)

    def _finished(self, sequence: Simulated) -> None:
        self._cache.finished(sequence)
        self.ended.append(sequence.id)

    def _with_reply(self, prompt: TokenizedRequest, exchange: Exchange, record: Record) -> TokenizedRequest:
        try:
            logged = read_record(record, None)[1][prompt.index - exchange.index]
            answered = self._encode(replace(logged, index=prompt.index, server_ids=prompt.request.server_ids))
        except RequestError as error:
            self._monitor.notice(self.watched, f"the reply to #{prompt.index} cannot be read: {error}")
            times = {"ttft": span(record.get("ttft_ms")), "duration": span(record["duration_ms"])}
            return replace(prompt, request=replace(prompt.request, **times))
        return replace(
            prompt, request=replace(answered.request, prompt=prompt.request.prompt), output_ids=answered.output_ids
        )

    def _encode(self, request: Request) -> TokenizedRequest:
        encoder = self._monitor.encoder
        try:
            return encoder.encode(request)
        finally:
            for text in encoder.notes.take_new():
                self._monitor.notice(self.watched, text)
                self._monitor.warn(text)

    def _cannot_inspect(self, index: int, error: RequestError) -> None:
        message = f"It was passed on, but cannot be inspected: {error}"
        self._cache.events += [ev.RequestQueued(index, b""), ev.RequestFinished(index, "error", message)]
        self.ended.append(index)
