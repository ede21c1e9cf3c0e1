"""The cassettes of vcrpy, pytest-recording and Ruby's VCR, in YAML or JSON."""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged
from inspector.logs.envelopes.http import exchange
from inspector.logs.fields import Fields, at_path, first, mapping, objects


def matches(record: Fields) -> bool:
    listed = first(record, "interactions", "http_interactions")
    return isinstance(listed, list) and all("request" in mapping(one) for one in listed[:1])


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        for one in objects(first(record, "interactions", "http_interactions"), "interactions"):
            request, response = mapping(one.get("request")), mapping(one.get("response"))
            status = at_path(response, "status.code") or response.get("status_code")
            date = at_path(response, "headers.date[0]") or at_path(response, "headers.date") or one.get("recorded_at")
            url, facts = first(request, "uri", "url"), {"timestamp": date}
            yield exchange(place.line, request.get("method"), url, status, _body(request), _body(response), facts)


def _body(message: Fields) -> object:
    body = first(message, "parsed_body", "body", "content")
    return body["string"] if isinstance(body, dict) and "string" in body else body
