"""An HTTP exchange from an archive or a cassette, as a call. Its headers hold keys, so none is passed on."""

import base64
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from inspector.logs.envelopes.call import Call, Entry, PassedOver
from inspector.logs.fields import Fields, mapping, whole_number
from inspector.logs.files.json_records import parse
from inspector.logs.files.stream import MAX_RECORD_CHARS
from inspector.logs.formats import replies
from inspector.logs.formats.table import PROMPT_KEYS, dialect_by_url, generates_text
from inspector.logs.formats.usage import usage_of
from inspector.logs.request import Caveat

_UNDECODED = Caveat("The reply is in an encoding that is not read, so its usage is unknown.", estimate=False)
# Of an AWS event: its two lengths and their checksum. Another checksum ends it.
_PRELUDE = struct.Struct(">III")


def exchange(line: int, method: object, url: object, status: object, sent: Any, received: Any, facts: Fields) -> Entry:
    if str(method or "POST").upper() != "POST":
        return PassedOver.OTHER_TRAFFIC
    url, body, response = str(url or "").partition("?")[0], mapping(_decoded(sent)), _decoded(received)
    if "contents" in (inner := mapping(body.get("request"))):
        # Google's Code Assist, which Gemini CLI calls, wraps both bodies once more.
        body, response = {"model": body.get("model"), **inner}, mapping(replies.whole(response)).get("response", {})
    dialect, has_prompt = dialect_by_url(url), not body.keys().isdisjoint((*PROMPT_KEYS, "contents"))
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
    return Call(
        line, body if has_prompt else None, response, dialect, {**facts, "url": url}, caveats=caveats, source=body
    )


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
