"""Predicts hits on simulated replicas. A log's replay, `watch --no-model` and the proxy all run on it."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from msgspec import Struct

from engine import events as ev
from engine.cache.groups import Name
from engine.cache.keys import KeyChain, root_key
from engine.cache.unlimited import KeySet
from inspector.diagnosis.miss_report import Eviction
from inspector.predict.blocks.clock import LoggedClock, LoggedSequence, StepClock, Turn
from inspector.predict.blocks.offload import OffloadTier
from inspector.predict.blocks.options import counts_later_sample, hit_limit
from inspector.predict.blocks.routing import router
from inspector.predict.blocks.server import SimulatedServer
from inspector.predict.keys import KeyedRequest, reply_of
from inspector.predict.protocol import Admitted, BlocksChanged, Emit, EventSink, Finished
from inspector.prompts.prices import Counts

if TYPE_CHECKING:
    from inspector.predict.blocks.deployment import Deployment


@dataclass(slots=True, eq=False, kw_only=True)
class _Sequence(LoggedSequence):
    keyed: KeyedRequest
    replica: int
    tier: OffloadTier | None
    offload_tokens: int = 0


class _Listener(Struct, frozen=True):
    replica: int
    emit: Emit

    def evicted(self, by: int, names: Collection[Name]) -> None:
        self.emit(BlocksChanged(names, Eviction(by), self.replica))

    def stored(self, names: Collection[Name]) -> None:
        self.emit(BlocksChanged(names, None, self.replica))


class _Reporter(Struct, frozen=True):
    """The servers' and clocks' callbacks. As the predictor's methods, a cycle would keep each replay alive."""

    emit: Emit
    block_size: int
    explains: bool
    sink: EventSink | None

    def admitted(self, sequence: _Sequence) -> None:
        choice = sequence.table.choice if sequence.table else None
        if not sequence.preemptions:
            keyed, tokens, on_gpu = sequence.keyed, sequence.prompt_tokens, sequence.cached_tokens
            if sequence.tier:
                loaded = sequence.tier.load(sequence.chain.keys, tokens, on_gpu)
                sequence.offload_tokens = min(loaded, sequence.max_hit - on_gpu)
            keys, loaded = keyed.keys(self.block_size) if self.explains else (), sequence.offload_tokens
            spec = sequence.server.cache.spec
            # A Mamba state cannot be read in the step that computes it.
            if counts_later_sample(sequence.request, spec.kind) and not spec.has_states:
                on_gpu, loaded = sequence.matchable(self.block_size) * self.block_size, 0
            place = sequence.arrival, sequence.replica
            self.emit(
                Admitted(keyed, Counts(tokens, on_gpu + loaded), *place, keys, choice=choice, offload_tokens=loaded)
            )
        elif self.sink:
            self.sink.emit(ev.RequestAdmitted(sequence.id, sequence.num_computed, 0.0, choice))

    def finished(self, sequence: _Sequence) -> None:
        if sequence.tier:
            lengths = sequence.prompt_tokens, sequence.total_tokens
            sequence.tier.finish(sequence.chain.keys, *lengths, sequence.cached_tokens, sequence.offload_tokens)
        self.emit(Finished(sequence.keyed, sequence.arrival, sequence.preemptions, sequence.recomputed_tokens))


class BlockPredictor:
    """A log's keys come in runs, which are quick to compare. A dashboard is shown real hashes instead."""

    def __init__(
        self, deployment: "Deployment", emit: Emit, explains: bool, sink: EventSink | None, only: range | None = None
    ) -> None:
        """With `only`, the requests of other replicas are routed and numbered, but not replayed."""
        self._replicas = only or range(sys.maxsize)
        self._deployment, self._spec, self._emit = deployment, deployment.cache, emit
        self._explains, self._sink = explains and not sink, sink
        self._route, self._arrivals, self._time = router(deployment), count(), 0.0
        self._servers: dict[int, SimulatedServer[_Sequence]] = {}
        self._reporter = reporter = _Reporter(emit, self._spec.block_size, self._explains, sink)
        self._logged_clock = LoggedClock(reporter.finished)
        self._clock = StepClock(reporter.finished, deployment.step_ms) if deployment.step_ms else self._logged_clock
        self._is_one_at_a_time = deployment.step_ms is None and deployment.offload is None
        self._tiers: dict[int, OffloadTier] = {}
        # By index, the requests that have begun and whose reply is not known yet.
        self._open: dict[int, _Sequence] = {}

    @property
    def turn(self) -> Turn:
        return self._clock.turn

    def begin(self, keyed: KeyedRequest) -> None:
        self._open[keyed.prompt.index] = sequence = self._sequence(keyed, self._route(keyed), next(self._arrivals))
        self._logged_clock.expect(sequence)

    def end(self, keyed: KeyedRequest) -> None:
        if self._open and (sequence := self._open.pop(keyed.prompt.index, None)):
            self._add_reply(sequence, keyed)
            self._logged_clock.expect_end(sequence)
            return
        if self._spec.num_blocks and (keyed := self._deployment.fitted(keyed)).total_tokens < keyed.prompt.num_tokens:
            return
        prompt, replica, arrival = keyed.prompt, self._route(keyed), next(self._arrivals)
        self._is_one_at_a_time &= prompt.request.duration is None
        if replica not in self._replicas:
            return
        is_plain = self._is_one_at_a_time and prompt.request.cache_options is None
        cache = self._server(replica).cache
        # In a what-if, a request may be sent to a replica that is too small for it. It then hits nothing.
        overflows = self._deployment.pools and cache.spec.fitting(keyed.total_tokens) < keyed.total_tokens
        if overflows or (is_plain and isinstance(cache, KeySet)):
            keys = keyed.keys(self._spec.block_size)
            hit = cache.serve_alone(keys, prompt.num_tokens, keyed.total_tokens) if isinstance(cache, KeySet) else 0
            self._emit(Admitted(keyed, Counts(prompt.num_tokens, hit), arrival, replica, keys))
            self._emit(Finished(keyed, arrival))
            return
        sequence = self._sequence(keyed, replica, arrival)
        if self._sink:
            self._add_reply(sequence, keyed)
        self._clock.send(sequence)

    def abort(self, index: int) -> None:
        if sequence := self._open.pop(index, None):
            self._logged_clock.abort(sequence)

    def run_until(self, time: float) -> None:
        self._time = time
        self._clock.run_until(time)

    def clear(self, replica: str | None = None, *, restarted: bool = False) -> None:
        for number in filter(self._replicas.__contains__, self._deployment.replicas_called(replica)):
            cache = self._server(number).cache
            if self._explains:
                self._emit(BlocksChanged(cache.names(), Eviction(None, cleared=True), number))
            cache.clear()
            if cache.spec.num_blocks != self._deployment.cache_at(number, self._time).num_blocks:
                del self._servers[number]
            if restarted and (tier := self._tier(number)):
                tier.restart()

    def would_hit(self, keyed: KeyedRequest) -> int:
        return self._server(0).cache.lookup(self._sequence(keyed, 0, -1)).num_keyed * self._spec.block_size

    def _server(self, replica: int) -> SimulatedServer[_Sequence]:
        if replica not in self._servers:
            events = self._sink.emit if self._sink else None
            listener = _Listener(replica, self._emit) if self._explains else None
            spec = self._deployment.cache_at(replica, self._time)
            self._servers[replica] = SimulatedServer(
                spec, self._reporter.admitted, events, listener, in_runs=not events
            )
        return self._servers[replica]

    def _tier(self, replica: int) -> OffloadTier | None:
        """A reset of the GPU's cache leaves it as it is."""
        if rules := self._deployment.offload:
            replica = 0 if rules.backend == "lmcache" else replica
            if replica not in self._tiers:
                self._tiers[replica] = OffloadTier(rules, self._spec.block_size)
        return self._tiers.get(replica)

    def _sequence(self, keyed: KeyedRequest, replica: int, arrival: int) -> _Sequence:
        prompt, request, server = keyed.prompt, keyed.prompt.request, self._server(replica)
        if self._sink is None:
            chain = keyed.chain(self._spec, in_runs=isinstance(server.cache, KeySet) or bool(self._spec.slots))
        else:
            model = self._sink.model
            partition = ("", request.adapter) if self._spec.slots else (model, prompt.namespace(model), request.salt)
            chain = KeyChain(root_key(*partition), prompt.ids_in(self._spec.block_size), prompt.ids)
        return _Sequence(
            request.index,
            chain,
            prompt.num_tokens,
            request.slot_options,
            hit_limit(request, self._spec.kind).tokens,
            request=request,
            server=server,
            total_tokens=keyed.total_tokens,
            keyed=keyed,
            arrival=arrival,
            replica=replica,
            tier=self._tier(replica),
        )

    def _add_reply(self, sequence: _Sequence, keyed: KeyedRequest) -> None:
        ids, total = reply_of(keyed.prompt, is_stepped=self._deployment.step_ms is not None)
        sequence.total_tokens, sequence.request = self._spec.fitting(total), keyed.prompt.request
        sequence.chain.extend(ids)
