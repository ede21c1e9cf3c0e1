"""Replays requests on simulated replicas, and tells what happened as it goes."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from msgspec import Struct

from engine import events as ev
from engine.cache.groups import Name
from engine.cache.unlimited import KeySet
from inspector.predict.blocks.clock import LoggedSequence, make_clock
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import routed
from inspector.predict.blocks.server import SimulatedServer
from inspector.predict.keys import KeyedRequest
from inspector.prompts.prices import Counts


class Admitted(Struct, frozen=True):
    keyed: KeyedRequest
    # Its place in the order of arrival. A busy server may admit requests in another.
    arrival: int
    replica: int
    cached_tokens: int
    # Only where a model ran.
    ttft_ms: float | None = None
    choice: ev.SlotChoice | None = None


class Evicted(Struct, frozen=True):
    replica: int
    # The request that needed the room.
    by: int
    names: Collection[Name]


class Stored(Struct, frozen=True):
    replica: int
    names: Collection[Name]


class Cleared(Struct, frozen=True):
    replica: int
    names: Collection[Name]


class Finished(Struct, frozen=True):
    keyed: KeyedRequest
    arrival: int
    preemptions: int = 0
    recomputed_tokens: int = 0


Outcome = Admitted | Evicted | Stored | Cleared | Finished


class Totals(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    recomputed_tokens: int = 0
    preemptions: int = 0
    # Of the requests that have a price.
    cost: float = 0.0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def computed(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.recomputed_tokens


@dataclass(slots=True, eq=False, kw_only=True)
class _Replayed(LoggedSequence):
    keyed: KeyedRequest
    arrival: int
    replica: int


class _Listener(Struct, frozen=True):
    replica: int
    outcomes: list[Outcome]

    def evicted(self, by: int, names: Collection[Name]) -> None:
        self.outcomes.append(Evicted(self.replica, by, names))

    def stored(self, names: Collection[Name]) -> None:
        self.outcomes.append(Stored(self.replica, names))


def replay(
    keyed_requests: Iterable[KeyedRequest], deployment: Deployment, *, explained: bool = True
) -> Iterator[Outcome]:
    """`keyed_requests` are in order of arrival. Unless `explained`, it tells only of their admissions and ends."""
    outcomes: list[Outcome] = []

    def admitted(sequence: _Replayed) -> None:
        if sequence.table and not sequence.preemptions:
            hit, choice = sequence.cached_tokens, sequence.table.choice
            outcomes.append(Admitted(sequence.keyed, sequence.arrival, sequence.replica, hit, choice=choice))

    def finished(sequence: _Replayed) -> None:
        outcomes.append(Finished(sequence.keyed, sequence.arrival, sequence.preemptions, sequence.recomputed_tokens))

    @cache
    def server(replica: int) -> SimulatedServer[_Replayed]:
        listener = _Listener(replica, outcomes) if explained else None
        return SimulatedServer(deployment.cache, admitted, None, listener, in_runs=True)

    clock, one_at_a_time = make_clock(finished, deployment.step_ms), deployment.step_ms is None
    for arrival, (keyed, replica) in enumerate(routed(keyed_requests, deployment)):
        request = keyed.prompt.request
        if request.after_clear:
            if request.time is not None:
                clock.run_until(request.time)
            for each in range(deployment.replicas):
                if explained:
                    outcomes.append(Cleared(each, server(each).cache.names()))
                server(each).cache.clear()
        one_at_a_time &= request.duration is None
        if one_at_a_time and isinstance(keys := server(replica).cache, KeySet):
            hit = keys.serve_alone(keyed.keys(deployment.cache.block_size), keyed.prompt.num_tokens, keyed.total_tokens)
            yield from (*outcomes, Admitted(keyed, arrival, replica, hit), Finished(keyed, arrival))
            outcomes.clear()
            continue
        sequence = _Replayed(
            request.index,
            keyed.chain(deployment.cache, in_runs=isinstance(server(replica).cache, KeySet)),
            keyed.prompt.num_tokens,
            request.slot_options,
            request=request,
            server=server(replica),
            total_tokens=keyed.total_tokens,
            keyed=keyed,
            arrival=arrival,
            replica=replica,
        )
        clock.send(sequence)
        yield from outcomes
        outcomes.clear()
    clock.run_until(math.inf)
    yield from outcomes


def admissions(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> list[Admitted]:
    return [outcome for outcome in replay(keyed_requests, deployment, explained=False) if isinstance(outcome, Admitted)]


def totals(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> Totals:
    tokens = cached = recomputed = preemptions = 0
    cost, pricing = 0.0, deployment.pricing
    for outcome in replay(keyed_requests, deployment, explained=False):
        if isinstance(outcome, Admitted):
            prompt = outcome.keyed.prompt
            tokens += prompt.num_tokens
            cached += outcome.cached_tokens
            if pricing:
                cost += pricing.cost(prompt.request, Counts(prompt.num_tokens, outcome.cached_tokens))
        elif isinstance(outcome, Finished):
            recomputed += outcome.recomputed_tokens
            preemptions += outcome.preemptions
    return Totals(tokens, cached, recomputed, preemptions, cost)
