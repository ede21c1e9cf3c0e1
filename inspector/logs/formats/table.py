"""Every dialect in which a record can hold a request, in the order they are tried."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat
from inspector.logs.errors import UNSERVED, UnknownShape
from inspector.logs.fields import Fields, fields, unquoted
from inspector.logs.format_names import OWN_APIS
from inspector.logs.formats import (
    anthropic,
    converse,
    frameworks,
    gemini,
    hash_trace,
    marks,
    ollama,
    openai_chat,
    plain,
    plain_chat,
    responses,
    transcript,
    usage,
)
from inspector.logs.formats.metadata import with_metadata, without_stub_usage
from inspector.logs.formats.other_fields import with_other_fields
from inspector.logs.request import PROXY_LOG, Missing, Request

PROMPT_KEYS = ("messages", "prompt", "prompt_token_ids", "input")
# The end of a URL says what its body is.
_ENDPOINTS = {
    "chat/completions": "openai",
    "completions": "plain",
    "responses": "responses",
    "messages": "anthropic",
    "generatecontent": "gemini",
    "converse": "converse",
    "converse-stream": "converse",
    "api/chat": "ollama",
    "api/generate": "ollama",
}
_NO_GENERATION = (
    *("embeddings", "embed", "embedcontent", "embedcontents"),
    *("score", "rerank", "moderations"),
    *("count_tokens", "count-tokens", "counttokens", "input_tokens", "tokenize"),
)


class Format(Struct, frozen=True):
    matches: Callable[[Fields], bool]
    read: Callable[[Fields], list[Request]]


def _wraps(record: Fields, *keys: str) -> bool:
    return record.keys().isdisjoint(PROMPT_KEYS) and any(isinstance(unquoted(record.get(key)), dict) for key in keys)


def _path_of(url: object) -> str:
    return str(url).partition("?")[0].rstrip("/").lower()


def generates_text(url: object) -> bool:
    return not _path_of(url).endswith(_NO_GENERATION)


def dialect_by_url(url: object) -> str | None:
    path = _path_of(url)
    return next((name for end, name in _ENDPOINTS.items() if path.endswith(end)), None)


def _read_wrapped(record: Fields, wrapper: str) -> tuple[str, list[Request]]:
    url = record.get("url", "")
    is_exact = wrapper == "batch" or PROXY_LOG in record
    if not generates_text(url):
        raise RequestError(f"/{_path_of(url).rpartition('/')[2][:80]} does not generate text.")
    body = unquoted(record.get("request") if wrapper == "pair" else record.get("body", record.get("params")))
    name = dialect_by_url(url)
    # In other logs, a gateway's URL often says less than the body does.
    if not (is_exact or (name in OWN_APIS and holds_prompt(body))):
        name = None
    name, requests = read_record(body, name, is_request=True)
    return name if name in OWN_APIS else wrapper, requests


def holds_prompt(body: object) -> bool:
    return isinstance(body, dict) and not body.keys().isdisjoint((*PROMPT_KEYS, "contents"))


_WRAPPERS = {"pair": ("request",), "batch": ("body", "params")}
FORMATS = {
    "hash-trace": Format(hash_trace.matches, hash_trace.read),
    "converse": Format(converse.matches, converse.read),
    "ollama": Format(ollama.matches, ollama.read),
    "transcript": Format(transcript.matches, transcript.read),
    "anthropic": Format(anthropic.matches, anthropic.read),
    "openai": Format(openai_chat.matches, openai_chat.read),
    "questions": Format(plain.matches_questions, plain.read_questions),
    "responses": Format(responses.matches, responses.read),
    "plain": Format(plain.matches, plain.read),
    "agent-trace": Format(plain.matches_trace, plain.read),
    "gemini": Format(gemini.matches, gemini.read),
    "usage": Format(usage.matches, usage.read),
}


def read_record(value: Any, name: str | None, *, is_request: bool = False) -> tuple[str, list[Request]]:
    """Its format's name, and its requests. `is_request` rules out a transcript."""
    if name is None and hash_trace.is_bare(value):
        return "hash-trace", hash_trace.read(value, value["output_length"])
    if name in (None, "openai") and (messages := plain_chat.messages_of(value)):
        if plain_chat.is_usual(value):
            return "openai", with_metadata([Request(Chat(tuple(messages)))], value)
        # An error is raised again below, with the right message's number.
        with suppress(RequestError):
            found, requests = _read_whole(plain_chat.first_and_last(value), name, is_request)
            if found == "openai" and len(messages) > 1:
                return found, [without_stub_usage(plain_chat.with_middle(requests[0], messages))]
    found, requests = _read_whole(value, name, is_request)
    return found, list(map(without_stub_usage, requests))


def _read_whole(value: object, name: str | None, is_request: bool) -> tuple[str, list[Request]]:
    if isinstance(value, str | list):
        value = {"messages" if isinstance(value, list) and value and isinstance(value[0], dict) else "prompt": value}
    record = frameworks.plain_record(fields(value, "The record"))
    _check_served(record)
    name = name or _detect(record, is_request)
    if name is None and isinstance(value, dict) and any(value.get(key, "") is None for key in PROMPT_KEYS):
        name, record = "plain", {**record, "prompt": ""}
    if name is None:
        keys = ", ".join(list(record)[:6])[:100] or "none"
        raise UnknownShape(f"No prompt, messages or prompt_token_ids; its keys are {keys}.")
    if name in _WRAPPERS:
        name, requests = _read_wrapped(record, name)
    elif record.get("messages") == [] and not record.get("prompt"):
        requests = plain.read({"prompt": ""})
    else:
        requests = [marks.extract(request, record) for request in FORMATS[name].read(record)]
        if name != "openai" and not record.keys().isdisjoint(("tools", "tool_config", "config")):
            requests = [replace(request, dialect=name) for request in requests]
    requests = list(map(with_missing_prompt_noted, with_metadata(requests, record)))
    if name not in OWN_APIS and (caveats := frameworks.unread(record)):
        requests = [replace(request, caveats=(*request.caveats, *caveats)) for request in requests]
    return name, requests if is_request else with_other_fields(requests, record)


def with_missing_prompt_noted(request: Request) -> Request:
    """A prompt that looks empty, and that the server counted tokens of, was left out of the log."""
    if isinstance(request.prompt, Missing) and request.reported_prompt_tokens and plain.EMPTY in request.caveats:
        return replace(request, caveats=tuple(usage.NO_PROMPT if c == plain.EMPTY else c for c in request.caveats))
    return request


def _detect(record: Fields, is_request: bool) -> str | None:
    for name, keys in _WRAPPERS.items() if "hash_ids" not in record else ():
        if _wraps(record, *keys):
            return name
    for name, known in FORMATS.items():
        if not (is_request and name == "transcript") and known.matches(record):
            return name
    return None


def _check_served(record: Fields) -> None:
    if PROXY_LOG in record and "unread_request" in record:
        raise RequestError(str(record["unread_request"])[:200])
    if PROXY_LOG in record and "unserved" in record:
        raise RequestError(f"{UNSERVED} {str(record['unserved'])[:200]}")
    if record.get("cache_hit") is True:
        raise RequestError("A gateway answered it from its own cache (cache_hit), so it reached no server.")
    is_output = (
        "custom_id" in record and "response" in record and record.keys().isdisjoint(("body", "request", *PROMPT_KEYS))
    )
    if is_output and not usage.matches(record):
        raise RequestError("This line of a batch's output has no usage, so its call may have failed.")
    if "input" in record and ("embed" in str(record.get("model")) or "encoding_format" in record):
        raise RequestError("An embedding request does not generate text.")
