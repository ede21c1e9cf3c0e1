"""Replays requests on simulated replicas, and tells what happened as it goes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from engine import scheduler
from engine.cache.spec import CacheSpec
from inspector.simulation.clock import LoggedClock
from inspector.simulation.jobs import Job
from inspector.simulation.routing import ROUTERS
from inspector.simulation.server import SimulatedServer


class Deployment(Struct, frozen=True):
    # Of each replica.
    cache: CacheSpec
    replicas: int = 1
    router: str = "round-robin"

    def with_blocks(self, num_blocks: int | None) -> "Deployment":
        return replace(self, cache=replace(self.cache, num_blocks=num_blocks))


class Admitted(Struct, frozen=True):
    job: Job
    replica: int
    cached_tokens: int
    # Only where a model ran.
    ttft_ms: float | None = None


class Evicted(Struct, frozen=True):
    replica: int
    # The request that needed the room.
    by: int
    keys: Sequence[bytes]


class Finished(Struct, frozen=True):
    job: Job


Outcome = Admitted | Evicted | Finished


@dataclass(slots=True, eq=False, kw_only=True)
class _Replayed(scheduler.Sequence):
    job: Job
    replica: int


def replay(jobs: Iterable[Job], deployment: Deployment) -> Iterator[Outcome]:
    """Requests are admitted in the order they come, unless one has to wait for room on its replica."""
    outcomes: list[Outcome] = []
    clock = LoggedClock[_Replayed]()

    def admitted(sequence: _Replayed) -> None:
        if not sequence.preemptions:
            outcomes.append(Admitted(sequence.job, sequence.replica, sequence.cached_tokens))

    @cache
    def server(replica: int) -> SimulatedServer[_Replayed]:
        return SimulatedServer(deployment.cache, admitted, None, lambda *args: outcomes.append(Evicted(replica, *args)))

    def end_by(time: float | None) -> None:
        for sequence in clock.ended_by(time):
            server(sequence.replica).end(sequence, sequence.job.total_tokens)
            outcomes.append(Finished(sequence.job))

    router = ROUTERS[deployment.router if deployment.replicas > 1 else "round-robin"]
    for job, replica in router(jobs, deployment.replicas):
        request = job.prompt.request
        end_by(request.time)
        sequence = _Replayed(request.index, job.chain, job.prompt.num_tokens, job=job, replica=replica)
        server(replica).begin(sequence)
        clock.start(request, sequence)
        yield from outcomes
        outcomes.clear()
    end_by(math.inf)
    yield from outcomes


def admissions(jobs: Iterable[Job], deployment: Deployment) -> list[Admitted]:
    return [outcome for outcome in replay(jobs, deployment) if isinstance(outcome, Admitted)]


def hit_rate(jobs: Sequence[Job], deployment: Deployment) -> float:
    return sum(one.cached_tokens for one in admissions(jobs, deployment)) / sum(job.prompt.num_tokens for job in jobs)
