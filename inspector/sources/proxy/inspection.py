"""The feed of a proxy: each request predicted as it comes, and set beside what the server then reports."""

import threading
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from engine import events as ev
from engine.errors import RequestError, UserError
from inspector.logs.formats.table import read_record
from inspector.logs.request import Request
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.fleet import Fleet
from inspector.sources.proxy.exchange import Record
from inspector.sources.proxy.messages import HUNG_UP, STOPPED
from inspector.sources.proxy.predictor import Predictor
from inspector.sources.proxy.relay import Relay


class Inspection:
    def __init__(self, fleet: Fleet, relay: Relay, upstream: str, url: str, block_size: int, num_blocks: int) -> None:
        self.session = fleet.open(upstream, "proxy")
        # The prompts that have ended, for whoever prints them.
        self.ended: deque[int] = deque(maxlen=10_000)
        self._fleet, self._relay, self._url = fleet, relay, url
        self._events: list[ev.Event] = []
        self._predictor = Predictor(fleet.encoder.options.model_name, block_size, num_blocks, self._events.append)
        # By exchange, the id of each of its prompts, or None for one that was refused.
        self._open: dict[int, list[int | None]] = {}
        self._last_id = 0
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
        waiting = None if self._last_id else f"No request yet. Give your client {self._url}/v1 as its base URL."
        return next(self.shortfalls(), waiting)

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
        if waiting := bool(self._relay.records):
            exchange, record = self._relay.records.popleft()
            if not self._unloadable:
                (self._end if "http_status" in record else self._begin)(exchange, record)
        if self._events:
            self.session.stats.batches += 1
            self._fleet.tell(self.session, *self._events)
            self._events.clear()
        return waiting

    def _load(self) -> None:
        try:
            self._fleet.encoder.load()
        except UserError as error:
            self._unloadable = str(error)
            self._fleet.warn(next(self.shortfalls()))

    def _begin(self, exchange: int, record: Record) -> None:
        ids = self._open[exchange] = []
        try:
            requests = read_record(record, None)[1]
        except RequestError as error:
            self._last_id += 1
            self._refuse(None, error)
            return
        for request in requests:
            self._last_id += 1
            request = replace(request, index=self._last_id)
            try:
                prompt = self._encode(request)
            except RequestError as error:
                self._refuse(request, error)
                ids.append(None)
                continue
            self._fleet.expect(self.session, prompt)
            ids.append(prompt.index if self._predictor.begin(prompt) else None)
            if ids[-1] is None:
                self.ended.append(prompt.index)

    def _end(self, exchange: int, record: Record) -> None:
        ids, unserved = self._open.pop(exchange), record.get("unserved")
        answered: TokenizedRequest | None = None
        request: Request | None = None
        try:
            # A reply and its usage are known only for a request with one prompt.
            if len(ids) == 1 and ids[0] and not unserved:
                [request] = read_record(record, None)[1]
                answered = self._encode(replace(request, server_ids=None))
        except RequestError as error:
            self._fleet.notice(self.session, f"the reply to #{ids[0]} cannot be read: {error}")
        reason: ev.FinishReason = "refused" if unserved else "stop"
        if not unserved and "broke_off" in record:
            reason = "cancelled" if record["broke_off"] in (HUNG_UP, STOPPED) else "error"
        for number in filter(None, ids):
            counts = (request.reported_cached_tokens, request.reported_prompt_tokens) if request else (None, None)
            self._events.append(ev.RequestReported(number, *counts, record.get("ttft_ms")))
            self._predictor.end(number, answered, reason, unserved or record.get("broke_off", ""))
            self.ended.append(number)

    def _encode(self, request: Request) -> TokenizedRequest:
        encoder = self._fleet.encoder
        try:
            return encoder.encode(request)
        finally:
            for text in encoder.notes.take_new():
                self._fleet.notice(self.session, text)
                self._fleet.warn(text)

    def _refuse(self, request: Request | None, error: RequestError) -> None:
        if request:
            self._fleet.expect(self.session, TokenizedRequest.empty(request))
        message = f"It was passed on, but cannot be inspected: {error}"
        self._events += [ev.RequestQueued(self._last_id, b""), ev.RequestFinished(self._last_id, "error", message)]
        self.ended.append(self._last_id)
