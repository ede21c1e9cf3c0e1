"""Recorded HTTP exchanges. Their headers hold keys, so no option can name one.

Archives are saved by browsers, mitmproxy and Polly; cassettes, in YAML or JSON, by vcrpy, pytest-recording and VCR.
"""

import base64
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver
from inspector.logs.fields import Fields, at_path, first, mapping, objects, whole_number
from inspector.logs.files.json_records import parse
from inspector.logs.files.stream import MAX_RECORD_CHARS
from inspector.logs.formats import replies
from inspector.logs.formats.table import dialect_by_url, generates_text, holds_prompt
from inspector.logs.formats.usage import usage_of
from inspector.logs.request import Caveat

CASSETTE_KEYS = ("interactions", "http_interactions")
_UNDECODED = Caveat("The reply is in an encoding that is not read, so its usage is unknown.", estimate=False)
# An AWS event begins with its two lengths and their checksum. Another checksum ends it.
_PRELUDE = struct.Struct(">III")


def is_archive(record: Fields) -> bool:
    return isinstance(record.get("log"), dict) and "entries" in mapping(record["log"])


def read_archives(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        for entry in objects(mapping(record.get("log")).get("entries"), "log.entries"):
            request, response = mapping(entry.get("request")), mapping(entry.get("response"))
            sent, received = _archived_body(request.get("post_data")), _archived_body(response.get("content"))
            url, status = request.get("url"), response.get("status")
            facts = {"timestamp": entry.get("started_date_time"), "duration_ms": entry.get("time")}
            call = exchange(place.line, request.get("method"), url, status, sent, received, facts)
            yield with_headers(call, request, response)


def _archived_body(logged: object) -> object:
    content = mapping(logged)
    text = content.get("text")
    return {"base64_string": text} if text and content.get("encoding") == "base64" else text


def is_cassette(record: Fields) -> bool:
    entries = first(record, *CASSETTE_KEYS)
    return isinstance(entries, list) and all("request" in mapping(entry) for entry in entries[:1])


def read_cassettes(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        for entry in objects(first(record, *CASSETTE_KEYS), "interactions"):
            request, response = mapping(entry.get("request")), mapping(entry.get("response"))
            sent, received = _cassette_body(request), _cassette_body(response)
            url, status = first(request, "uri", "url"), at_path(response, "status.code") or response.get("status_code")
            date = at_path(response, "headers.date[0]") or at_path(response, "headers.date") or entry.get("recorded_at")
            call = exchange(place.line, request.get("method"), url, status, sent, received, {"timestamp": date})
            yield with_headers(call, request, response)


def with_headers(call: Entry, request: Fields, response: Fields) -> Entry:
    headers = {"headers": request.get("headers"), "response.headers": response.get("headers")}
    return replace(call, headers=headers) if isinstance(call, ModelCall) else call


def _cassette_body(message: Fields) -> object:
    body = first(message, "parsed_body", "body", "content")
    return body["string"] if isinstance(body, dict) and "string" in body else body


def exchange(line: int, method: object, url: object, status: object, sent: Any, received: Any, facts: Fields) -> Entry:
    if str(method or "POST").upper() != "POST":
        return PassedOver.OTHER_TRAFFIC
    url, body, response = str(url or "").partition("?")[0], mapping(_decoded(sent)), _decoded(received)
    if "contents" in (inner := mapping(body.get("request"))):
        # Google's Code Assist, which Gemini CLI calls, wraps both bodies once more.
        body, response = {"model": body.get("model"), **inner}, mapping(replies.whole(response)).get("response", {})
    dialect, has_prompt = dialect_by_url(url), holds_prompt(body)
    if not generates_text(url):
        return PassedOver.NO_GENERATION
    # A web application has /messages too. A model's API names a model, in the body or in the URL.
    asks_a_model = has_prompt and ("model" in body or "/model" in url or dialect in ("openai", "plain"))
    if not (asks_a_model or usage_of(mapping(replies.whole(response))).prompt):
        return PassedOver.OTHER_TRAFFIC
    # A browser writes 0 where it got no answer.
    if status == 0 or (whole_number(status) or 0) >= 400:
        return PassedOver.FAILED
    caveats = (_UNDECODED,) if received and response is None else ()
    request = body if has_prompt else None
    return ModelCall(line, request, response, dialect, {**facts, "url": url}, caveats=caveats, source=body)


def _decoded(body: Any) -> Any:
    """Binary bodies come as `{"base64_string": ...}`. None for one that cannot be read."""
    if not (isinstance(body, dict) and "base64_string" in body):
        return body
    try:
        data = base64.b64decode(str(body["base64_string"]))
        if data.startswith((b"\x1f\x8b", b"\x78")):
            data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MAX_RECORD_CHARS)
        return list(_aws_events(data)) if data.startswith(b"\0") else data.decode()
    except (ValueError, zlib.error, struct.error):
        return None


def _aws_events(data: bytes) -> Iterator[Any]:
    at = 0
    while at < len(data):
        size, headers, _ = _PRELUDE.unpack_from(data, at)
        if size <= _PRELUDE.size:
            raise ValueError("An event is shorter than its own prelude.")
        yield parse(data[at + _PRELUDE.size + headers : at + size - 4].decode())
        at += size
