"""Routers: which replica each request goes to. Each sees one request at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import cycle

from engine.cache.runs import Reach
from inspector.simulation.deployment import Deployment
from inspector.simulation.jobs import Job

# A prefix-aware router passes over a replica that has had more than its share of requests times this, plus the grace.
_IMBALANCE = 1.25
_GRACE = 4

Routed = Iterator[tuple[Job, int]]


def routed(jobs: Iterable[Job], deployment: Deployment) -> Routed:
    return ROUTERS[deployment.router if deployment.replicas > 1 else "round-robin"](jobs, deployment)


def busiest_share(jobs: Iterable[Job], deployment: Deployment) -> float:
    """The share of all requests that one replica gets at most."""
    loads = Counter(replica for _, replica in routed(jobs, deployment))
    return max(loads.values()) / loads.total()


def _round_robin(jobs: Iterable[Job], deployment: Deployment) -> Routed:
    return zip(jobs, cycle(range(deployment.replicas)))


def _sticky(jobs: Iterable[Job], deployment: Deployment) -> Routed:
    homes: dict[Hashable, int] = {}
    return ((job, homes.setdefault(job.session, len(homes) % deployment.replicas)) for job in jobs)


def _prefix(jobs: Iterable[Job], deployment: Deployment) -> Routed:
    """Like real ones, it remembers what it sent where, and does not know what has been evicted."""
    sent, loads = defaultdict[int, Reach](Reach), [0] * deployment.replicas
    for done, job in enumerate(jobs):
        keys, most = job.keys(deployment.cache.block_size), done / len(loads) * _IMBALANCE + _GRACE
        matches = {replica: reach.shared(keys) for replica, reach in sent.items() if loads[replica] <= most}
        longest = max(matches.values(), default=0)
        best = (at for at, load in enumerate(loads) if load <= most and matches.get(at, 0) == longest)
        replica = min(best, key=loads.__getitem__)
        loads[replica] += 1
        sent[replica].add(keys, len(keys))
        yield job, replica


ROUTERS: dict[str, Callable[[Iterable[Job], Deployment], Routed]] = {
    "round-robin": _round_robin,
    "sticky": _sticky,
    "prefix": _prefix,
}
