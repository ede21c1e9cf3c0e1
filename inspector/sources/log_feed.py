"""Shows a log's calls as soon as they are read, with no model: for `watch --follow` and `watch --headless`."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from engine import events as ev
from engine.errors import RequestError, UserError
from inspector.config.inputs import text_options, with_facts
from inspector.logs.log import Log
from inspector.logs.replicas import SERVERS_DIFFER
from inspector.logs.request import Missing, Request
from inspector.logs.server_facts import ServerFacts
from inspector.predict.replay import send
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.live import DECIDING_CALLS, LiveCache
from inspector.sources.monitor import Monitor

# Files are looked at after a pause this long. Where that takes long, it is longer, to keep to about 2% of a core.
_LEAST_PAUSE, _MOST_PAUSE, _PAUSE_FACTOR = 0.2, 0.5, 50


class LogFeed:
    def __init__(self, monitor: Monitor, name: str) -> None:
        self.live = LiveCache(monitor, monitor.open(name, "log"), "simulation")
        self._monitor, self._name, self._typed = monitor, name, monitor.settings
        # By replica, its latest settings.
        self._servers: dict[str | None, ServerFacts] = {}
        self._read: deque[Log | Exception] = deque()
        self._waiting: deque[Request] = deque()
        # The requests so far, while the cache can still change.
        self._deciding: list[Request] | None = []
        self._has_begun = False
        self.failure: Exception | None = None
        # Until what the files held at first is shown.
        monitor.is_loading = True
        monitor.feeds.append(self)

    def add(self, log: Log) -> None:
        self._read.append(log)

    def follow(self, poll: Callable[[], Log]) -> None:
        """Reading is on a thread, as a long file would hold up the keys."""
        threading.Thread(target=self._poll_forever, args=(poll,), daemon=True).start()

    def _poll_forever(self, poll: Callable[[], Log]) -> None:
        try:
            while True:
                began = time.thread_time()
                log = poll()
                if self._monitor.is_loading or log.requests or log.promptless or log.warnings:
                    self.add(log)
                time.sleep(min(max((time.thread_time() - began) * _PAUSE_FACTOR, _LEAST_PAUSE), _MOST_PAUSE))
        except Exception as error:
            self._read.append(error)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._monitor.is_loading)

    def trouble(self) -> str | None:
        if self.failure:
            return f"The log is no longer followed. {self.failure}"
        return None if self._has_begun or self._monitor.is_loading else f"No call yet. Following {self._name}."

    def pump(self) -> bool:
        if self.failure or not (self._waiting or self._read):
            return False
        try:
            if self._waiting:
                self._submit(self._waiting.popleft())
            elif isinstance(read := self._read.popleft(), Log):
                self._take(read)
            else:
                raise read
        except UserError as error:
            self.failure = error
        if self._has_begun:
            if not self._waiting:
                # A call is logged once it has ended, so none is still running.
                self.live.prediction.predictor.run_until(math.inf)
            self.live.fold()
        self._monitor.is_loading &= bool(self._waiting)
        return True

    def _take(self, log: Log) -> None:
        for text in log.warnings:
            self._monitor.warn(text)
        if not (requests := list(log.all_requests())):
            return
        if not self._has_begun:
            self._settle_on(replace(log, server=requests[0].server or log.server))
        if self._deciding is not None:
            self._deciding += requests
            setup = self.live.choose(self._deciding)
            if not self._has_begun or setup != self.live.prediction.setup:
                if self._has_begun:
                    self.live.start_over(setup, has_shown=True)
                self.live.begin_on(setup)
                self._has_begun, requests = True, self._deciding
            if len(self._deciding) >= DECIDING_CALLS:
                self._deciding = None
        self._waiting.extend(requests)

    def _settle_on(self, log: Log) -> None:
        """The first calls tell the server, and the template that suits them."""
        monitor = self._monitor
        monitor.settings, doubts = with_facts(self._typed, log.server)
        for text in doubts:
            monitor.warn(text)
        monitor.read_with(encoder := Encoder(text_options(monitor.settings, log), log))
        monitor.decodes = not log.trace_block_size and all(map(encoder.can_tokenize, log.requests))
        self.live.watched.settings, self.live.watched.decodes = monitor.settings, monitor.decodes
        self.live.trace_block_size = log.trace_block_size

    def _meet_server(self, request: Request, server: ServerFacts) -> None:
        self._servers[request.replica] = server
        if self._typed.provider or server == self._monitor.settings.server:
            return
        if len(self._servers) > 1:
            self._monitor.warn(SERVERS_DIFFER)
            return
        self.live.leave_cache()
        self._settle_on(Log([request], [], server=server))
        self.live.begin_on(self.live.choose([request]))
        self._deciding = None

    def _submit(self, request: Request) -> None:
        if request.server and request.server != self._servers.get(request.replica):
            self._meet_server(request, request.server)
        prediction, watched = self.live.prediction, self.live.watched
        request = prediction.setup.screened(request)
        if request.time is not None:
            # What ended before it came is shown before its row.
            prediction.predictor.run_until(request.time)
        if prediction.setup.facts.unit and isinstance(request.prompt, Missing):
            self._only_count(request, "stop", next((one.text for one in request.caveats), "Its prompt is empty."))
            return
        try:
            prompt = watched.encoder.encode(request)
        except RequestError as error:
            self._only_count(request, "refused", str(error))
            return
        self._monitor.expect(watched, prompt)
        if refusal := prediction.queue(prompt):
            prediction.events.append(ev.RequestFinished(prompt.index, "refused", refusal))
        else:
            send(prediction.predictor, prediction.keyed(prompt, ev.RequestFinished(prompt.index, "stop")))

    def _only_count(self, request: Request, reason: ev.FinishReason, why: str) -> None:
        self._monitor.expect(self.live.watched, TokenizedRequest.empty(request))
        events = ev.RequestQueued(request.index, b""), ev.RequestFinished(request.index, reason, why)
        self.live.prediction.events.extend(events)
