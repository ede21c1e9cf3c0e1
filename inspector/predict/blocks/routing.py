"""Routers: which replica each request goes to. Each sees one request at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import cycle

from engine.cache.runs import Reach
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.keys import KeyedRequest

# A prefix-aware router passes over a replica that has had more than its share of requests times this, plus the grace.
_IMBALANCE = 1.25
_GRACE = 4

Routed = Iterator[tuple[KeyedRequest, int]]


def routed(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> Routed:
    return ROUTERS[deployment.router if deployment.replicas > 1 else "round-robin"](keyed_requests, deployment)


def busiest_share(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> float:
    """The share of all requests that one replica gets at most."""
    loads = Counter(replica for _, replica in routed(keyed_requests, deployment))
    return max(loads.values()) / loads.total()


def _round_robin(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> Routed:
    return zip(keyed_requests, cycle(range(deployment.replicas)))


def _sticky(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> Routed:
    homes: dict[Hashable, int] = {}
    return ((keyed, homes.setdefault(keyed.session, len(homes) % deployment.replicas)) for keyed in keyed_requests)


def _prefix(keyed_requests: Iterable[KeyedRequest], deployment: Deployment) -> Routed:
    """Like real ones, it remembers what it sent where, and does not know what has been evicted."""
    sent, loads = defaultdict[int, Reach](Reach), [0] * deployment.replicas
    for done, keyed in enumerate(keyed_requests):
        keys, most = keyed.keys(deployment.cache.block_size), done / len(loads) * _IMBALANCE + _GRACE
        matches = {replica: reach.shared(keys) for replica, reach in sent.items() if loads[replica] <= most}
        longest = max(matches.values(), default=0)
        best = (at for at, load in enumerate(loads) if load <= most and matches.get(at, 0) == longest)
        replica = min(best, key=loads.__getitem__)
        loads[replica] += 1
        sent[replica].add(keys, len(keys))
        yield keyed, replica


ROUTERS: dict[str, Callable[[Iterable[KeyedRequest], Deployment], Routed]] = {
    "round-robin": _round_robin,
    "sticky": _sticky,
    "prefix": _prefix,
}
