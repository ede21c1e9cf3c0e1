"""The proxy's feed: each request is predicted, and set beside what the server then reports.

Requests run on the clock that `analyze` replays the log with, so both get the same results. That clock needs to know
how long each running reply is, so a prediction waits a moment for the requests that it overlaps.

The cache is chosen as `analyze` chooses it, from the replies so far. If a reply changes that choice, the inspection
starts over.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from engine import events as ev
from engine.cache.kinds import LLAMA_CPP
from engine.errors import RequestError, TemplateLimitError, UserError
from inspector.config.inputs import text_options, with_facts
from inspector.config.settings import Settings
from inspector.logs.chains import Chains
from inspector.logs.formats.responses import NO_HISTORY
from inspector.logs.formats.table import read_record
from inspector.logs.request import CACHE_CLEARED, RESTARTED, Request
from inspector.logs.times import span
from inspector.predict.blocks.clock import begin_time
from inspector.predict.protocol import CacheSetup
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.asking import Answers
from inspector.sources.live import DECIDING_CALLS, LiveCache
from inspector.sources.monitor import Monitor
from inspector.sources.proxy.exchange import Exchange, Record
from inspector.sources.proxy.relay import Relay, Step
from inspector.sources.proxy.upstream import Upstream
from inspector.sources.proxy.upstream_events import UpstreamEvents
from inspector.view.source import PROXY

# How long a prediction waits for the answer to an earlier request. After that, the earlier one is taken as accepted,
# and its reply takes no blocks until it ends.
_PATIENCE_SECONDS = 2.0
# A server sends its events from another thread, so a request's last ones can come just after its reply.
_EVENT_LAG_SECONDS = 0.1
_BATCHES_AT_ONCE = 100


class Inspection:
    def __init__(self, monitor: Monitor, relay: Relay, upstream: Upstream, url: str, typed: Settings) -> None:
        """`typed` has the user's options, which go before what the server says."""
        self.watched = monitor.open(upstream.name, "proxy")
        self.live = LiveCache(monitor, self.watched, "proxy")
        self._monitor, self._relay, self._upstream, self._url, self._typed = monitor, relay, upstream, url, typed
        # While the cache can still change: the steps so far, and the requests of each exchange that was served.
        self._steps_taken: list[Step] | None = []
        self._served: dict[Exchange, list[Request]] = {}
        self._chains = Chains()
        self._unloadable: str | None = None
        self._upstream_events: UpstreamEvents | None = None
        self._learn(upstream.answers)
        self._begin_on(self._choose())
        monitor.feeds.append(self)

    def _learn(self, answers: Answers) -> None:
        """Takes the server's word on its model and cache, and joins its events and metrics to the requests."""
        monitor, self._answers = self._monitor, answers
        monitor.settings, doubts = with_facts(self._typed, facts := self._answers.facts)
        for text in (*self._answers.doubts_for(self._typed.given), *doubts):
            monitor.warn(text)
        self.watched.settings = monitor.settings
        monitor.read_with(Encoder(text_options(monitor.settings)))
        self._loading = threading.Thread(target=self._load, daemon=True)
        self._load_error: UserError | None = None
        # Hosted calls need no download, so the default tokenizer waits until a request needs it.
        if monitor.encoder.options.names_any:
            self._loading.start()
        if facts and facts.cache != LLAMA_CPP.name and not self._upstream_events:
            self._upstream_events = UpstreamEvents(self._upstream, monitor.encoder, self._show_load)
            if self._upstream_events.why_not:
                monitor.notice(self.watched, f"no real blocks: {self._upstream_events.why_not}")

    def _show_load(self, load: ev.ServerLoad) -> None:
        if load != self.watched.timeline.live.load:
            self._cache.events.append(load)

    def _learn_again(self, answers: Answers) -> None:
        """The server has come up, or was restarted with other settings."""
        is_first_answer = self._answers.facts is None and self._steps_taken is not None
        self._learn(answers)
        try:
            (self._start_over if is_first_answer else self._go_on)(self._choose())
        except UserError as error:
            self._stop_inspecting(error)

    def _go_on(self, setup: CacheSetup) -> None:
        """The requests under way begin again."""
        for prompt in chain(*self._prompts.values()):
            self._cache.predictor.abort(prompt.index)
        self.live.leave_cache()
        self._relay.steps.extendleft(Step(exchange, ends=False) for exchange in reversed(self._open))
        self._steps_taken, self._served = None, {}
        self._begin_on(setup)

    def close(self) -> None:
        if self._upstream_events:
            self._upstream_events.close()

    def _choose(self, asked: Iterable[Request] = ()) -> CacheSetup:
        return self.live.choose(sorted(chain(asked, *self._served.values()), key=lambda request: request.index))

    def _begin_on(self, setup: CacheSetup) -> None:
        self.watched.timeline.live.source = PROXY
        self.live.begin_on(setup)
        self._cache = self.live.prediction
        # The exchanges whose answer has not been taken in, oldest first; and those of them that have begun.
        self._open: dict[Exchange, None] = {}
        self._begun: set[Exchange] = set()
        self._prompts: dict[Exchange, list[TokenizedRequest]] = {}
        # Prompts larger than our cache, by index. Their rows end when the server has answered, which may say why.
        self._too_large: dict[Exchange, dict[int, str]] = {}

    @property
    def loading(self) -> bool:
        return self._loading.is_alive()

    def trouble(self) -> str | None:
        if not self._relay.running:
            return "The proxy has stopped, and passes no requests. Start it again."
        waiting = f"No request yet. Give your client {self._url}/v1 as its base URL."
        return next(self.shortfalls(), waiting if self._relay.next_index == self._relay.first_index else None)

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
        # Settings that replace others wait for the step of the first request that met them.
        if self._answers.facts is None and self._upstream.answers != self._answers:
            self._learn_again(self._upstream.answers)
            return True
        if self._unloadable:
            self._relay.steps.clear()
            self._open.clear()
        # The server's events come first, as a reply is joined to those that have arrived.
        has_events = False
        for _ in range(_BATCHES_AT_ONCE):
            if not (self._upstream_events and self._upstream_events.pump()):
                break
            has_events = True
        if self._upstream_events and (why := self._upstream_events.give_up_if_shut_out()):
            self._monitor.warn(f"The server's real blocks are not shown. {why}")
        if self._upstream_events and not self._relay.steps:
            self._upstream_events.advance(time.time() - _PATIENCE_SECONDS)
        self._cache.predictor.run_until(self._known_until())
        # Folding comes before the next step, as a request is encoded for the cache that is on show.
        try:
            return self._fold() or self._take_step() or has_events
        except TemplateLimitError as error:
            self._stop_inspecting(error)
            return False

    def _fold(self) -> bool:
        # Until a reply has shown which cache it is, the notes may be of another.
        return self.live.fold(tells_notes=bool(self._served) or self._steps_taken is None)

    def _load(self) -> None:
        try:
            self._monitor.encoder.load()
        except UserError as error:
            self._load_error = error
            if self._monitor.encoder.options.names_any:
                self._stop_inspecting(error)

    def _has_tokenizer(self, was_answered: bool) -> bool:
        """Begins to load it. If that fails, the reply may yet show a hosted cache, which does without."""
        if self._monitor.encoder.loaded or not self._cache.setup.facts.is_own_server:
            return True
        if self._load_error is None:
            self._loading.start()
        elif was_answered:
            self._stop_inspecting(self._load_error)
        return False

    def _stop_inspecting(self, error: UserError) -> None:
        self._unloadable = str(error)
        self._monitor.warn(next(self.shortfalls()))

    def _known_until(self) -> float:
        """The time up to which no open exchange can change what happened. It begins those that are under way."""
        # What the relay has yet to hand over happened no earlier than this.
        known = self._relay.steps[0][0].time if self._relay.steps else math.inf
        for exchange in self._open:
            if exchange.time > known:
                break
            overdue = exchange.answered is None and time.monotonic() - exchange.seen_at > _PATIENCE_SECONDS
            # A request that the server refuses must not touch the cache, so it waits for a sign of the answer.
            streams = exchange.ttft_ms is not None and exchange in self._prompts and not exchange.asks_for_ids
            holds_up_others = overdue and exchange.index + exchange.num_prompts < self._relay.next_index
            if exchange not in self._begun and (streams or holds_up_others):
                self._begin(exchange)
            if not overdue or exchange not in self._begun:
                begun = (begin_time(prompt.request) for prompt in self._prompts.get(exchange, ()))
                known = min(known, max(begun, default=exchange.time) if streams else exchange.time)
        return known

    def _take_step(self) -> bool:
        if not self._relay.steps:
            return False
        exchange, ends, answers = step = self._relay.steps[0]
        if answers and answers != self._answers:
            self._learn_again(answers)
            return True
        follows_events = self._upstream_events and self._upstream_events.endpoints
        if ends and follows_events and exchange.since_answer < _EVENT_LAG_SECONDS:
            return False
        was_answered = bool(exchange.answered)
        if (ends or self._steps_taken == []) and self._starts_over_for(exchange):
            return True
        if not self._has_tokenizer(was_answered):
            return False
        self._relay.steps.popleft()
        if self._steps_taken is not None:
            self._steps_taken.append(step)
        if ends:
            self._answer(exchange)
            return True
        if CACHE_CLEARED in exchange.request:
            self._cache.predictor.clear(restarted=RESTARTED in exchange.request)
        if exchange in self._open:
            return True
        self._open[exchange] = None
        # Its row shows at once, unless the reply is to bring the server's own token ids, or its history is yet to come.
        if not (exchange.asks_for_ids or self._awaits_parent(exchange)):
            self._queue(exchange, exchange.request)
        return True

    def _starts_over_for(self, exchange: Exchange) -> bool:
        """If this reply changes the choice of cache, all steps so far are taken again on the new one.

        Until there is a reply, the first request chooses, by its model's name.
        """
        if self._steps_taken is not None and len(self._steps_taken) >= 2 * DECIDING_CALLS:
            # A refused request says nothing of the cache, so it only loses its row if the inspection starts over.
            refused = {step.exchange for step in self._steps_taken if step.ends and step.exchange.refusal}
            self._steps_taken = [step for step in self._steps_taken if step[0] not in refused]
            if len(self._steps_taken) >= 2 * DECIDING_CALLS:
                self._steps_taken, self._served = None, {}
        is_served = exchange.answered and not exchange.refusal
        is_first = not (self._served or self._steps_taken)
        if self._steps_taken is None or exchange in self._served or not (is_served or is_first):
            return False
        try:
            if is_served:
                self._served[exchange] = self._requests(exchange, exchange.answered or {})
                setup = self._choose()
            else:
                # Gemini's name counts only with usage, which its reply will have.
                asked = [replace(one, reported_cached_tokens=0) for one in _as_sent(exchange, exchange.request)]
                setup = self._choose(asked)
        except UserError:
            return False
        if setup == self._cache.setup:
            return False
        self._start_over(setup)
        return True

    def _start_over(self, setup: CacheSetup) -> None:
        self.live.start_over(setup, has_shown=len(self._served) > 1)
        self._relay.steps.extendleft(reversed(self._steps_taken or ()))
        self._steps_taken = []
        self._begin_on(setup)

    def _queue(self, exchange: Exchange, record: Record) -> None:
        prompts = self._prompts[exchange] = []
        try:
            requests = self._requests(exchange, record)
        except RequestError as error:
            self._cannot_inspect(exchange.index, error)
            return
        for request in requests:
            try:
                prompt = self.watched.encoder.encode(request)
            except RequestError as error:
                self._monitor.expect(self.watched, TokenizedRequest.empty(request))
                self._cannot_inspect(request.index, error)
                continue
            self._monitor.expect(self.watched, prompt)
            if refusal := self._cache.queue(prompt):
                self._too_large.setdefault(exchange, {})[request.index] = refusal
            else:
                prompts.append(prompt)

    def _begin(self, exchange: Exchange) -> None:
        if exchange not in self._prompts:
            self._queue(exchange, exchange.request)
        self._begun.add(exchange)
        times, prompts = {"ttft": span(exchange.ttft_ms), "duration": None}, self._prompts[exchange]
        prompts[:] = (replace(prompt, request=replace(prompt.request, **times)) for prompt in prompts)
        for prompt in prompts:
            self._cache.predictor.begin(self._cache.keyed(prompt))

    def _answer(self, exchange: Exchange) -> None:
        record, cache = exchange.answered or {}, self._cache
        if exchange not in self._prompts:
            self._queue(exchange, exchange.request if exchange.refusal else record)
        reason: ev.FinishReason = (
            "stop" if "broke_off" not in record else "cancelled" if exchange.cancelled else "error"
        )
        for index, ours in self._too_large.pop(exchange, {}).items():
            cache.events.append(ev.RequestFinished(index, "refused", exchange.refusal or ours))
        for asked in self._prompts.pop(exchange):
            if exchange.refusal:
                cache.predictor.abort(asked.index)
                cache.events.append(ev.RequestFinished(asked.index, "refused", exchange.refusal))
                continue
            prompt = self._with_reply(asked, exchange, record)
            request = cache.setup.screened(prompt.request)
            if request.prompt is not prompt.request.prompt:
                cache.predictor.abort(prompt.index)
                self._monitor.expect(self.watched, TokenizedRequest.empty(request))
                cache.events.append(ev.RequestFinished(prompt.index, reason, request.caveats[0].text))
                continue
            counts = (request.reported_cached_tokens, request.reported_prompt_tokens)
            reported = ev.RequestReported(prompt.index, *counts, record.get("ttft_ms"))
            reported = self._upstream_events.joined(prompt, reported) if self._upstream_events else reported
            self._monitor.answer(self.watched, prompt := replace(prompt, request=request))
            ending = ev.RequestFinished(prompt.index, reason, record.get("broke_off", ""))
            cache.predictor.end(cache.keyed(prompt, reported, ending))
        del self._open[exchange]
        self._begun.discard(exchange)

    def _with_reply(self, prompt: TokenizedRequest, exchange: Exchange, record: Record) -> TokenizedRequest:
        try:
            logged = self._requests(exchange, record)[prompt.index - exchange.index]
            answered = self.watched.encoder.encode(replace(logged, server_ids=prompt.request.server_ids))
        except RequestError as error:
            self._monitor.notice(self.watched, f"the reply to #{prompt.index} cannot be read: {error}")
            times = {"ttft": span(record.get("ttft_ms")), "duration": span(record["duration_ms"])}
            return replace(prompt, request=replace(prompt.request, **times))
        return replace(
            prompt, request=replace(answered.request, prompt=prompt.request.prompt), output_ids=answered.output_ids
        )

    def _cannot_inspect(self, index: int, error: RequestError) -> None:
        message = f"It was passed on, but cannot be inspected: {error}"
        self._cache.events += [ev.RequestQueued(index, b""), ev.RequestFinished(index, "error", message)]

    def _requests(self, exchange: Exchange, record: Record) -> list[Request]:
        """With the history that the server keeps, as far as it passed through here."""
        requests = _as_sent(exchange, record)
        if record is exchange.answered:
            self._keep(exchange, requests)
        if any(NO_HISTORY in request.caveats for request in requests):
            # A parent may have ended, and its step be yet to come.
            for other in self._open:
                if other.index < exchange.index and other.answered:
                    with contextlib.suppress(RequestError):
                        self._keep(other, _as_sent(other, other.answered))
        return list(map(self._chains.whole, requests))

    def _keep(self, exchange: Exchange, requests: list[Request]) -> None:
        for request in requests:
            # Agents that resend their whole history ask the server to keep nothing, and would fill the disk.
            if request.link or exchange.request["request"].get("store") is not False:
                self._chains.add(request)

    def _awaits_parent(self, exchange: Exchange) -> bool:
        """A client may go on from a streamed reply before that stream is closed."""
        if len(self._open) == 1 or not exchange.may_continue:
            return False
        try:
            return any(NO_HISTORY in request.caveats for request in self._requests(exchange, exchange.request))
        except RequestError:
            return False


def _as_sent(exchange: Exchange, record: Record) -> list[Request]:
    return [replace(request, index=at) for at, request in enumerate(read_record(record, None)[1], exchange.index)]
