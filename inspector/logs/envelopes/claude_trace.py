"""claude-trace's log: the HTTP exchanges of Claude Code, one a line."""

from collections.abc import Iterable, Iterator

from inspector.logs import times
from inspector.logs.envelopes.call import Entry, Logged
from inspector.logs.envelopes.http import exchange, with_headers
from inspector.logs.fields import Fields, first, mapping


def matches(record: Fields) -> bool:
    return "logged_at" in record and {"url", "timestamp"} <= mapping(record.get("request")).keys()


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        request, response = mapping(record.get("request")), mapping(record.get("response"))
        # The reply's time is that of its headers, which a stream sends with its first token.
        wait = times.between(request.get("timestamp"), response.get("timestamp"))
        facts = {"timestamp": request.get("timestamp"), "ttft_ms" if "body_raw" in response else "duration_ms": wait}
        sent, received = request.get("body"), first(response, "body", "body_raw")
        # A call that was never answered has no status.
        status = response.get("status_code", 0)
        call = exchange(place.line, request.get("method"), request.get("url"), status, sent, received, facts)
        yield with_headers(call, request, response)
