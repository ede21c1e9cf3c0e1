"""A request and its reply, as a record of the proxy's log."""

import json
import zlib
from datetime import UTC, datetime
from typing import Any

from inspector.logs.formats import streamed
from inspector.logs.formats.table import PROXY_LOG
from inspector.sources.proxy.messages import HUNG_UP, STOPPED, RequestSeen, ResponseSeen

VERSION = 1
_LARGEST_DECODED = 256 << 20
# Some gateways take credentials in the body.
_SECRET = ("api_key", "apikey", "authorization", "password", "secret", "headers", "access_token", "credentials")

Record = dict[str, Any]


def asked(message: RequestSeen) -> Record:
    record: Record = {
        PROXY_LOG: VERSION,
        "timestamp": datetime.fromtimestamp(message.time, UTC).isoformat(),
        "url": message.path,
    }
    try:
        body = json.loads(_decoded(message.body, message.encoding))
        return {**record, "request": {name: value for name, value in body.items() if not _is_secret(name)}}
    except (ValueError, RecursionError, AttributeError):
        return {**record, "unread_request": "Its body is no JSON object that we can read."}


def answered(record: Record, message: ResponseSeen) -> Record:
    record = {**record, "http_status": message.status or None}
    if message.status >= 300:
        # Not its body: an error can quote the key that it refuses.
        return {**record, "unserved": f"The server answered {message.status}."}
    if message.broken:
        hung_up = message.status or message.broken in (HUNG_UP, STOPPED)
        record["broke_off" if hung_up else "unserved"] = message.broken
    if message.ttft_ms is not None:
        record["ttft_ms"] = round(message.ttft_ms, 2)
    try:
        text = _decoded(message.body, message.encoding).decode(errors="replace")
        reply = json.loads(text) if message.ttft_ms is None else streamed.assemble(streamed.events_in(text))
    except (ValueError, RecursionError):
        return {**record, "unread_reply": "It was cut off, or is in no shape or encoding that we can read."}
    if isinstance(reply, dict) and reply.pop("error", None):
        record["broke_off"] = "The server sent an error."
    return {**record, "response": reply} if isinstance(reply, dict) and reply else record


def _is_secret(name: str) -> bool:
    return any(word in name.lower().replace("-", "_") for word in _SECRET)


def _decoded(body: bytes, encoding: str) -> bytes:
    if encoding.lower() in ("", "identity"):
        return body
    try:
        # It takes gzip and zlib alike.
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, _LARGEST_DECODED)
    except zlib.error as error:
        raise ValueError(f"It is not gzip or deflate, but {encoding}.") from error
