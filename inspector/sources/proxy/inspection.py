"""The proxy's feed: each request is predicted, and set beside what the server then reports.

Requests begin and end in the simulated cache in the order they did on the wire. The log has those times, so `analyze`
replays the same order and gets the same results.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from engine import events as ev
from engine.cache.spec import CacheSpec
from engine.errors import RequestError, UserError
from inspector.logs.formats.table import read_record
from inspector.logs.request import Request
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.fleet import Fleet
from inspector.sources.proxy.exchange import Exchange, Record
from inspector.sources.proxy.relay import Relay, Step
from inspector.sources.simulated import SimulatedCache
from inspector.view.source import PROXY, PROXY_DEVICE

# A request that the server refuses must not touch the cache, so its prediction waits for the server's answer. Servers
# refuse at once, so after this long it is taken as accepted if it holds up others.
_PATIENCE_SECONDS = 2.0


class Inspection:
    def __init__(self, fleet: Fleet, relay: Relay, upstream: str, url: str, spec: CacheSpec) -> None:
        self.session = fleet.open(upstream, "proxy")
        self.session.timeline.live.source = PROXY
        # The prompts that have ended, for whoever prints them.
        self.ended: deque[int] = deque(maxlen=10_000)
        self._fleet, self._relay, self._url = fleet, relay, url
        self._cache = SimulatedCache(fleet.encoder.options.model_name, PROXY_DEVICE, spec)
        # The steps that wait their turn, and the prompts of each exchange that is in the cache's queue or running.
        self._steps: deque[Step] = deque()
        self._prompts: dict[Exchange, list[TokenizedRequest]] = {}
        self._unloadable: str | None = None
        self._loading = threading.Thread(target=self._load, daemon=True)
        self._loading.start()
        fleet.feeds.append(self)

    @property
    def loading(self) -> bool:
        return self._loading.is_alive()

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
            self._fleet.warn(self._relay.warnings.popleft())
        if self.loading:
            return False
        if self._unloadable:
            self._relay.steps.clear()
        busy = True
        if self._steps and self._is_due(self._steps[0].exchange):
            exchange, ends = self._steps.popleft()
            (self._end if ends else self._begin)(exchange)
        elif self._relay.steps:
            self._steps.append(step := self._relay.steps.popleft())
            # Its row shows at once, unless the reply is to bring the server's own token ids.
            if not step.ends and not step.exchange.asks_for_ids:
                self._queue(step.exchange, step.exchange.request)
        else:
            busy = False
        for batch in self._cache.receive():
            self.session.stats.batches += 1
            self._fleet.add(self.session, batch, trusted=True)
        return busy

    def _load(self) -> None:
        try:
            self._fleet.encoder.load()
        except UserError as error:
            self._unloadable = str(error)
            self._fleet.warn(next(self.shortfalls()))

    def _is_due(self, exchange: Exchange) -> bool:
        holds_up_others = len(self._steps) > 1 and time.monotonic() - exchange.seen_at > _PATIENCE_SECONDS
        return exchange.answered is not None or (exchange.accepted and not exchange.asks_for_ids) or holds_up_others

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
                self._fleet.expect(self.session, TokenizedRequest.empty(request))
                self._cannot_inspect(index, error)
                continue
            self._fleet.expect(self.session, prompt)
            prompts.append(prompt) if self._cache.queue(prompt) else self.ended.append(index)

    def _begin(self, exchange: Exchange) -> None:
        if exchange not in self._prompts:
            self._queue(exchange, exchange.answered if exchange.answered and not exchange.refusal else exchange.request)
        for prompt in () if exchange.refusal else self._prompts[exchange]:
            self._cache.begin(prompt.index)

    def _end(self, exchange: Exchange) -> None:
        record = exchange.answered or {}
        reason: ev.FinishReason = (
            "stop" if "broke_off" not in record else "cancelled" if exchange.cancelled else "error"
        )
        for prompt in self._prompts.pop(exchange):
            self.ended.append(prompt.index)
            if exchange.refusal:
                self._cache.refuse(prompt.index, exchange.refusal)
                continue
            request = (prompt := self._with_reply(prompt, exchange, record)).request
            counts = (request.reported_cached_tokens, request.reported_prompt_tokens)
            self._cache.events.append(ev.RequestReported(prompt.index, *counts, record.get("ttft_ms")))
            self._fleet.answer(self.session, prompt)
            self._cache.end(prompt, reason, record.get("broke_off", ""))

    def _with_reply(self, prompt: TokenizedRequest, exchange: Exchange, record: Record) -> TokenizedRequest:
        try:
            logged = read_record(record, None)[1][prompt.index - exchange.index]
            answered = self._encode(replace(logged, index=prompt.index, server_ids=prompt.request.server_ids))
        except RequestError as error:
            self._fleet.notice(self.session, f"the reply to #{prompt.index} cannot be read: {error}")
            return prompt
        return replace(
            prompt, request=replace(answered.request, prompt=prompt.request.prompt), output_ids=answered.output_ids
        )

    def _encode(self, request: Request) -> TokenizedRequest:
        encoder = self._fleet.encoder
        try:
            return encoder.encode(request)
        finally:
            for text in encoder.notes.take_new():
                self._fleet.notice(self.session, text)
                self._fleet.warn(text)

    def _cannot_inspect(self, index: int, error: RequestError) -> None:
        message = f"It was passed on, but cannot be inspected: {error}"
        self._cache.events += [ev.RequestQueued(index, b""), ev.RequestFinished(index, "error", message)]
        self.ended.append(index)
