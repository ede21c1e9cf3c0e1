"""Tells which replica served each request."""

from collections.abc import Collection
from itertools import combinations

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.records import BY_FILE
from inspector.logs.store import StoredRequests

_MOST_REPLICAS = 4096
# Two proxies' logs are of two replicas if they ran side by side for this share of the shorter one's time. The pieces
# of one rotated log overlap only by a request's length.
_SIDE_BY_SIDE = 0.5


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


def _are_side_by_side(one: tuple[float, float], other: tuple[float, float]) -> bool:
    shared = min(one[1], other[1]) - max(one[0], other[0])
    return shared > _SIDE_BY_SIDE * min(one[1] - one[0], other[1] - other[0])
