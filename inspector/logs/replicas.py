"""Tells which replica served each request, and with which settings."""

from collections import Counter, deque
from collections.abc import Collection
from itertools import combinations

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.records import BY_FILE
from inspector.logs.request import AFTER_RESTART, Request
from inspector.logs.server_facts import ServerFacts
from inspector.logs.store import StoredRequests

SERVERS_DIFFER = "The servers of this log differ, and this shows one cache. `analyze` gives each its own."
_MOST_REPLICAS = 4096
# Two proxies' logs are of two replicas if they ran side by side for this share of the shorter one's time. The pieces
# of one rotated log overlap only by a request's length.
_SIDE_BY_SIDE = 0.5
# The last requests, which tell the servers as they are now.
_RECENT = 100


def with_replicas(requests: StoredRequests, field: str | None, proxy_logs: Collection[str]) -> StoredRequests:
    """The lines of a proxy's log name their upstream. Those of an earlier release do not, so their times tell."""
    if field not in (None, BY_FILE):
        lacking = sum(number for request, number in requests.profile.counted() if request.replica is None)
        if lacking:
            raise UserError(
                f"{lacking:,} of {len(requests):,} requests lack the field '{field}'. Check --replica-field."
            )
        if len({request.replica for request in requests.profile}) > _MOST_REPLICAS:
            raise UserError(f"The field '{field}' has over {_MOST_REPLICAS:,} values. Check --replica-field.")
        return requests
    if not field and (len(proxy_logs) < 2 or all(request.replica for request in requests.profile)):
        return requests
    spans: dict[str, tuple[float, float]] = {}
    for request in requests:
        first, last = spans.get(request.place.file, (time := request.time or 0,) * 2)
        spans[request.place.file] = min(first, time), max(last, time)
    if field or (len(spans) > 1 and all(_are_side_by_side(*pair) for pair in combinations(spans.values(), 2))):
        return requests.replaced_by(replace(request, replica=request.place.file) for request in requests)
    return requests


def with_restarts(requests: StoredRequests) -> tuple[StoredRequests, ServerFacts | None]:
    """New settings mean an empty cache. `requests` are in order of time.

    Also gives the settings that most replicas have now, with the smallest of their pools.
    """
    if len(every := {request.server for request in requests.profile if request.server}) < 2:
        return requests, next(iter(every), None)
    latest, recent = dict[str | None, ServerFacts](), deque[tuple[str | None, ServerFacts]](maxlen=_RECENT)

    def marked(request: Request) -> Request:
        if not request.server:
            # An earlier release wrote them only once.
            return replace(request, server=latest.get(request.replica)) if request.proxied else request
        before, latest[request.replica] = latest.get(request.replica, request.server), request.server
        recent.append((request.replica, request.server))
        if before == request.server or AFTER_RESTART in request.caveats:
            return request
        return replace(request, after_clear=True, caveats=(*request.caveats, AFTER_RESTART))

    def but_its_pool(server: ServerFacts) -> ServerFacts:
        return replace(server, num_blocks=None, kv_cache_dtype=None, caching_off=False)

    requests = requests.replaced_by(map(marked, requests))
    now = [server for replica, server in recent if server == latest[replica]]
    votes = Counter(map(but_its_pool, now))
    return requests, min(now, key=lambda one: (-votes[but_its_pool(one)], one.num_blocks or 0, repr(one)))


def _are_side_by_side(one: tuple[float, float], other: tuple[float, float]) -> bool:
    shared = min(one[1], other[1]) - max(one[0], other[0])
    return shared > _SIDE_BY_SIDE * min(one[1] - one[0], other[1] - other[0])
