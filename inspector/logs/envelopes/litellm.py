"""LiteLLM's standard logging payloads, and the rows of its spend log."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from inspector.logs import times
from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver
from inspector.logs.envelopes.traced import body_of, with_caveats
from inspector.logs.fields import Fields, at_path, first, label, mapping, rows, unquoted
from inspector.logs.formats.table import PROMPT_KEYS
from inspector.logs.formats.usage import count_in, tier_in, usage_of

_OTHER_CALLS = ("embed", "moderation", "rerank", "image", "speech", "transcription", "mcp", "file", "batch")
_REDACTED = "redacted-by-litellm"


def matches(record: Fields) -> bool:
    if isinstance(page := record.get("data"), list):
        return any(matches(mapping(row)) for row in page[:1])
    return "call_type" in record and "start_time" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        yield from (_call(place.line, row) for row in rows(record))


def _call(line: int, record: Fields) -> Entry:
    metadata = mapping(record.get("metadata"))
    if "failure" in (record.get("status"), metadata.get("status")):
        return PassedOver.FAILED
    if any(word in str(record.get("call_type")) for word in _OTHER_CALLS):
        return PassedOver.NO_GENERATION
    # That is the gateway's cache of whole replies. A spend log writes the flag as text.
    if str(record.get("cache_hit")).lower() == "true":
        return PassedOver.GATEWAY_HIT
    usage = usage_of({"usage": first(metadata, "usage_object", "additional_usage_values")})
    start = record.get("start_time")
    facts = {
        "model": record.get("model"),
        "timestamp": start,
        "duration_ms": times.between(start, record.get("end_time")),
        "session_id": record.get("session_id") or None,
        "user": record.get("end_user") or record.get("user") or None,
        **tier_in(mapping(record.get("model_parameters"))),
    }
    call = ModelCall(
        line,
        _request(record),
        unquoted(record.get("response")) or None,
        facts=facts,
        usage=replace(usage, prompt=usage.prompt or count_in(record, "prompt_tokens")),
        thread=label(record.get("trace_id"), "trace_id"),
        # Its mock and its cache give several calls the same id.
        id=(name, str(start)) if (name := label(first(record, "request_id", "id"), "id")) else None,
        source=record,
    )
    return with_caveats(call)


def _request(record: Fields) -> Fields | None:
    sent = mapping(record.get("proxy_server_request"))
    body = mapping(sent.get("body")) or sent
    if body.keys().isdisjoint(PROMPT_KEYS):
        if not (prompt := body_of(record.get("messages"))):
            return None
        beside = ("model", "model_parameters", "optional_params", "tools", "cache_salt", "system")
        body = {**{key: record[key] for key in beside if key in record}, **prompt}
        if "messages" in body and (instructions := at_path(record, "model_parameters.instructions")):
            body["system_prompt"] = instructions
    return None if _REDACTED in (at_path(body, "messages[0].content"), body.get("input"), body.get("prompt")) else body
