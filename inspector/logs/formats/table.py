"""Every record format, in the order they are tried."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.fields import Fields, canonical, fields, unquoted
from inspector.logs.formats import anthropic, dialects, hash_trace, openai_chat, plain, responses, transcript
from inspector.logs.formats.envelope import with_envelope
from inspector.logs.request import PROXY_LOG, Request

_PROMPT_KEYS = ("messages", "prompt", "prompt_token_ids", "input")
# A batch line's url says what its body is.
_ENDPOINTS = {"chat/completions": "openai", "completions": "plain", "responses": "responses", "messages": "anthropic"}


class Format(Struct, frozen=True):
    matches: Callable[[Fields], bool]
    read: Callable[[Fields], list[Request]]


def _wraps(key: str) -> Callable[[Fields], bool]:
    return lambda record: isinstance(unquoted(record.get(key)), dict) and not any(k in record for k in _PROMPT_KEYS)


def _read_batch(record: Fields) -> list[Request]:
    return read_record(unquoted(record.get("body", record.get("params"))), _format_by_url(record), is_request=True)[1]


def _read_pair(record: Fields) -> list[Request]:
    name = _format_by_url(record) if PROXY_LOG in record else None
    return read_record(unquoted(record.get("request")), name, is_request=True)[1]


def _format_by_url(record: Fields) -> str | None:
    url = str(record.get("url", "")).partition("?")[0].rstrip("/")
    if url.endswith(("embeddings", "score", "rerank", "moderations")):
        raise RequestError(f"{url[:80]} does not generate text.")
    return next((name for path, name in _ENDPOINTS.items() if url.endswith(path)), None)


FORMATS = {
    "hash-trace": Format(hash_trace.matches, hash_trace.read),
    "pair": Format(_wraps("request"), _read_pair),
    "batch": Format(lambda record: _wraps("body")(record) or _wraps("params")(record), _read_batch),
    "transcript": Format(transcript.matches, transcript.read),
    "anthropic": Format(anthropic.matches, anthropic.read),
    "openai": Format(openai_chat.matches, openai_chat.read),
    "questions": Format(plain.matches_questions, plain.read_questions),
    "responses": Format(responses.matches, responses.read),
    "plain": Format(plain.matches, plain.read),
    "agent-trace": Format(plain.matches_trace, plain.read),
}


def read_record(value: object, name: str | None, *, is_request: bool = False) -> tuple[str, list[Request]]:
    """Its format's name, and its requests. `is_request` rules out a transcript."""
    if isinstance(value, str | list):
        value = {"messages" if isinstance(value, list) and value and isinstance(value[0], dict) else "prompt": value}
    record = dialects.plain_record(fields(value, "The record"))
    _check_served(record)
    name = name or _detect(record, is_request)
    if name is None:
        path = _path_to_prompt(record)
        keys = ", ".join(list(record)[:6])[:100] or "none"
        way_out = f"Pass --field {path}." if path else "If another field holds it, pass --field PATH."
        raise RequestError(f"No prompt, messages or prompt_token_ids; its keys are {keys}. {way_out}")
    requests = with_envelope(FORMATS[name].read(record), record)
    if caveats := dialects.unread(record):
        requests = [replace(request, caveats=(*request.caveats, *caveats)) for request in requests]
    return name, requests


def _detect(record: Fields, is_request: bool) -> str | None:
    for name, known in FORMATS.items():
        if not (is_request and name == "transcript") and known.matches(record):
            return name
    return None


def _check_served(record: Fields) -> None:
    if PROXY_LOG in record and "unread_request" in record:
        raise RequestError(str(record["unread_request"])[:200])
    if PROXY_LOG in record and "unserved" in record:
        raise RequestError(f"It reached no cache. {str(record['unserved'])[:200]}")
    if record.get("cache_hit") is True:
        raise RequestError("A gateway answered it from its own cache (cache_hit), so it reached no server.")
    if "custom_id" in record and "response" in record and not {"body", "request", *_PROMPT_KEYS} & record.keys():
        raise RequestError("This is a batch's output, which holds no prompts. Pass the batch's input file.")
    if "input" in record and ("embed" in str(record.get("model")) or "encoding_format" in record):
        raise RequestError("An embedding request does not generate text.")


def _path_to_prompt(record: Fields, depth: int = 4) -> str | None:
    for key, value in record.items():
        value = unquoted(value)
        in_list = isinstance(value, list) and bool(value)
        inner = value[0] if in_list else value
        if isinstance(inner, dict):
            if any(canonical(name) in _PROMPT_KEYS for name in inner):
                return key
            if depth and not in_list and (rest := _path_to_prompt(inner, depth - 1)):
                return f"{key}.{rest}"
    return None
