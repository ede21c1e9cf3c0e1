"""HTTP archives, as browsers, mitmproxy and Polly save them."""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged
from inspector.logs.envelopes.http import exchange
from inspector.logs.fields import Fields, mapping, objects


def matches(record: Fields) -> bool:
    return isinstance(record.get("log"), dict) and "entries" in mapping(record["log"])


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        for entry in objects(mapping(record.get("log")).get("entries"), "log.entries"):
            request, response = mapping(entry.get("request")), mapping(entry.get("response"))
            sent, received = _body(mapping(request.get("post_data"))), _body(mapping(response.get("content")))
            facts = {"timestamp": entry.get("started_date_time"), "duration_ms": entry.get("time")}
            yield exchange(
                place.line, request.get("method"), request.get("url"), response.get("status"), sent, received, facts
            )


def _body(content: Fields) -> object:
    text = content.get("text")
    return {"base64_string": text} if text and content.get("encoding") == "base64" else text
