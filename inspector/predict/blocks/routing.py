"""Routers: which replica each request goes to. Each sees one request at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import cycle
from typing import TYPE_CHECKING

from engine.cache.runs import Reach
from inspector.predict.keys import KeyedRequest

if TYPE_CHECKING:
    from inspector.predict.blocks.deployment import Deployment

# A prefix-aware router passes over a replica that has had more than its share of requests times this, plus the grace.
_IMBALANCE = 1.25
_GRACE = 4

Router = Callable[[KeyedRequest], int]


def router(deployment: "Deployment") -> Router:
    return ROUTERS[deployment.router if deployment.replicas > 1 else "round-robin"](deployment)


def routed(requests: Iterable[KeyedRequest], deployment: "Deployment") -> Iterator[tuple[KeyedRequest, int]]:
    route = router(deployment)
    return ((keyed, route(keyed)) for keyed in requests)


def busiest_share(requests: Iterable[KeyedRequest], deployment: "Deployment") -> float:
    """The share of all requests that one replica gets at most."""
    loads = Counter(map(router(deployment), requests))
    return max(loads.values()) / loads.total()


def _round_robin(deployment: "Deployment") -> Router:
    turns = cycle(range(deployment.replicas))
    return lambda _: next(turns)


def _sticky(deployment: "Deployment") -> Router:
    homes: dict[Hashable, int] = {}
    return lambda keyed: homes.setdefault(keyed.session, len(homes) % deployment.replicas)


def _prefix(deployment: "Deployment") -> Router:
    """Like real routers, it remembers what it sent where, and does not know what has been evicted."""
    sent, loads = defaultdict[int, Reach](Reach), [0] * deployment.replicas

    def route(keyed: KeyedRequest) -> int:
        keys, most = keyed.keys(deployment.cache.block_size), sum(loads) / len(loads) * _IMBALANCE + _GRACE
        matches = {replica: reach.shared(keys) for replica, reach in sent.items() if loads[replica] <= most}
        longest = max(matches.values(), default=0)
        best = (at for at, load in enumerate(loads) if load <= most and matches.get(at, 0) == longest)
        replica = min(best, key=loads.__getitem__)
        loads[replica] += 1
        sent[replica].add(keys, len(keys))
        return replica

    return route


def _logged(deployment: "Deployment") -> Router:
    numbers = {name: number for number, name in enumerate(deployment.replica_names)}
    # A log can begin with lines of an earlier release, which name no upstream.
    return lambda keyed: numbers.get(keyed.prompt.request.replica or "", 0)


ROUTERS: dict[str, Callable[["Deployment"], Router]] = {
    "logged": _logged,
    "round-robin": _round_robin,
    "sticky": _sticky,
    "prefix": _prefix,
}
