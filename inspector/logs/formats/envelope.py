"""What a record of any format may carry beside its prompt: partition, time, sampling, reply and usage."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from engine.errors import RequestError
from engine.sequence import SlotOptions
from inspector.logs import times
from inspector.logs.fields import Fields, at_path, fields, first, label, tokens, unquoted, whole_number
from inspector.logs.formats import anthropic, responses, streamed
from inspector.logs.formats.content import chat_message
from inspector.logs.request import PROXY_LOG, Caveat, Hashes, Reply, Request, Tokens

_TIMES = ("timestamp", "@timestamp", "start_time", "arrival_time", "created_at", "created", "ts", "time", "date")
_ADAPTERS = ("lora_name", "lora_request.lora_name", "lora_path", "adapter")
_USERS = ("user", "user_id", "safety_identifier", "metadata.user_id", "tenant", "tenant_id")
_SESSIONS = ("session_id", "conversation_id", "metadata.session_id", "prompt_cache_key")
_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos")
_SAMPLING_KEYS = frozenset({*_SAMPLING, "max_completion_tokens", "max_output_tokens", "stop_sequences"})
_OF_A_SENDER = _SAMPLING_KEYS | {
    "model",
    "cache_salt",
    "id_slot",
    "cache_prompt",
    *(path.partition(".")[0] for path in _ADAPTERS + _USERS + _SESSIONS),
}
_CACHED = (
    "usage.prompt_tokens_details.cached_tokens",
    "usage.input_tokens_details.cached_tokens",
    "usage.cache_read_input_tokens",
    "usage.prompt_cache_hit_tokens",
    "usage.cached_tokens",
    "meta_info.cached_tokens",
    "timings.cache_n",
    "cached_tokens",
)
_PROMPT_TOKENS = ("usage.prompt_tokens", "meta_info.prompt_tokens")
_OUTPUT_TOKENS = ("usage.completion_tokens", "usage.output_tokens", "meta_info.completion_tokens", "output_length")
_STREAM = re.compile(r"(data|event):")
# A record with none of these has no reply to read.
_OF_A_REPLY = frozenset(
    {"response", "choices", "status", "output", "completion", "output_token_ids", "output_ids", "prompt_token_ids"}
    | {
        name
        for path in (*_CACHED, *_PROMPT_TOKENS, *_OUTPUT_TOKENS, "usage.input_tokens")
        for name in (path, path.partition(".")[0])
    }
)
_UNSET: tuple[object, ...] = (None, {})
_LENGTH_LIMIT = ("length", "max_tokens")

_UNREAD_REPLY = Caveat("The reply is in no known shape, so its blocks are not cached here.", estimate=False)
_FAILED = Caveat("The server answered with an error. These are counted as if it had served them.", estimate=False)


def with_envelope(requests: list[Request], record: Fields) -> list[Request]:
    """Fill what the requests lack. So an inner record wins over its wrapper."""
    logged_time = first(record, *_TIMES)
    found: dict[str, Any] = {"time": times.seconds(logged_time)}
    if "duration_ms" in record or "ttft_ms" in record:
        found |= {"duration": times.span(record.get("duration_ms")), "ttft": times.span(record.get("ttft_ms"))}
        found["proxied"] = PROXY_LOG in record and found["duration"] is not None
    if not _OF_A_SENDER.isdisjoint(record):
        found |= {
            "model": label(record.get("model"), "model") if not isinstance(record.get("model"), dict) else None,
            "adapter": _name(record, _ADAPTERS),
            "salt": label(record.get("cache_salt"), "cache_salt"),
            "user": _name(record, _USERS),
            "session": _name(record, _SESSIONS),
            "sampling": _sampling(record),
            "slot_options": _slot_options(record),
        }
    caveats = [times.UNREADABLE] if logged_time not in (None, "") and found["time"] is None else []
    # A reply and its usage belong to one request, and not to each turn of a transcript.
    if len(requests) == 1 and not _OF_A_REPLY.isdisjoint(record):
        _read_response(record, requests[0], found, caveats)
    if PROXY_LOG in record and logged_time:
        # The proxy saw when it came. A time in its body is whatever the client put there.
        requests = [replace(request, time=None) for request in requests]
    return [_filled(request, found, caveats) for request in requests]


def _filled(request: Request, found: dict[str, Any], caveats: list[Caveat]) -> Request:
    # A flag is unset while it is false, but a count or a time of 0 is set.
    lacking = {
        name: value
        for name, value in found.items()
        if value is True or (value is not None and getattr(request, name) in _UNSET)
    }
    if caveats:
        lacking["caveats"] = (*request.caveats, *(caveat for caveat in caveats if caveat not in request.caveats))
    return replace(request, **lacking)


def _name(record: Fields, paths: tuple[str, ...]) -> str | None:
    values = (at_path(record, path) for path in paths if path.partition(".")[0] in record)
    return next((label(value, "") for value in values if isinstance(value, str | int)), None)


def _slot_options(record: Fields) -> SlotOptions | None:
    """llama-server takes an `id_slot` of -1 for none. Its reply has one too, which tells the slot that it chose."""
    pinned = None if "timings" in record else whole_number(record.get("id_slot"))
    options = SlotOptions(pinned, str(record.get("cache_prompt")).lower() != "false")
    return None if options == SlotOptions() else options


def _sampling(record: Fields) -> dict[str, Any]:
    if _SAMPLING_KEYS.isdisjoint(record):
        return {}
    aliases = {
        "max_tokens": first(record, "max_completion_tokens", "max_output_tokens"),
        "stop": record.get("stop_sequences"),
    }
    given = {**{key: record.get(key) for key in _SAMPLING}, **{key: v for key, v in aliases.items() if v}}
    return {key: value for key, value in given.items() if value is not None}


def _read_response(record: Fields, request: Request, found: dict[str, Any], caveats: list[Caveat]) -> None:
    logged = _whole(unquoted(record.get("response")))
    response = fields(logged, "response") if isinstance(logged, dict) else {}
    failed = (whole_number(response.get("status_code")) or 0) >= 400
    if isinstance(body := unquoted(response.get("body")), dict):
        response = fields(body, "response.body")
    # A flat record has these fields at its top.
    reply = {**record, **response}
    found["reported_cached_tokens"] = _count(reply, _CACHED)
    found["reported_prompt_tokens"] = _count(reply, _PROMPT_TOKENS) or _input_tokens(reply)
    found["output_length"] = _count(reply, _OUTPUT_TOKENS)
    if (reused := _count(reply, ("timings.cache_n",))) is not None:
        found["from_llama_server"] = True
        # Its streams and its own /completion route have no usage.
        if not found["reported_prompt_tokens"] and (computed := _count(reply, ("timings.prompt_n",))):
            found["reported_prompt_tokens"] = reused + computed
    if found["time"] is None:
        found["time"] = times.seconds(first(response, "created", "created_at"))
    ids = reply.get("prompt_token_ids") or at_path(reply.get("choices"), "[0].prompt_token_ids")
    if ids and not isinstance(request.prompt, Tokens | Hashes):
        found["server_ids"] = tokens(ids, "prompt_token_ids")
    if failed or record.get("status") == "failure" or response.get("error"):
        caveats.append(_FAILED)
        return
    try:
        found["output"] = _output(reply, response, logged if response else record.get("response"))
    except RequestError:
        caveats.append(_UNREAD_REPLY)


def _whole(logged: object) -> object:
    """A streamed reply is a list of chunks, or their text."""
    chunks = streamed.events_in(logged) if isinstance(logged, str) and _STREAM.match(logged) else logged
    with contextlib.suppress(ValueError):
        return (streamed.assemble(chunks) if isinstance(chunks, list | Iterator) else None) or logged
    return logged


def _count(reply: Fields, paths: tuple[str, ...]) -> int | None:
    counts = (whole_number(at_path(reply, path)) for path in paths if path in reply or path.partition(".")[0] in reply)
    return next((count for count in counts if count is not None), None)


def _input_tokens(reply: Fields) -> int | None:
    """Anthropic counts what it read from and wrote to its cache apart from the rest."""
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    counts = [_count(reply, (f"usage.{name}",)) for name in names]
    return None if counts[0] is None else sum(filter(None, counts))


def _output(reply: Fields, response: Fields, logged: object) -> Reply | Tokens | None:
    choice = fields(at_path(reply.get("choices"), "[0]") or {}, "choices[0]")
    if ids := choice.get("token_ids") or first(reply, "output_token_ids", "output_ids"):
        return tokens(ids, "output_token_ids")
    cut_off = (
        reply.get("broke_off") is not None
        or (first(choice, "finish_reason") or first(reply, "finish_reason", "stop_reason")) in _LENGTH_LIMIT
    )
    if "message" in choice:
        return Reply(chat_message(fields(choice["message"], "message"), "message", set()), cut_off)
    if isinstance(reply.get("output"), list) and (turns := responses.convert(reply["output"], "output", set())):
        return Reply(turns[0], reply.get("status") == "incomplete")
    if "stop_type" in response and isinstance(response.get("content"), str):
        # llama-server's own /completion route.
        return Reply({"role": "assistant", "content": response["content"]}, response["stop_type"] == "limit")
    if "content" in response:
        turns = anthropic.convert({**response, "role": "assistant"}, "content", set())
        return Reply(turns[-1], cut_off)
    texts = (choice.get("text"), response.get("text"), reply.get("output"), reply.get("completion"), logged)
    text = next((text for text in texts if isinstance(text, str)), None)
    if isinstance(logged, list) or (text is not None and text is logged and _STREAM.match(text)):
        raise RequestError("streamed")
    return None if text is None else Reply({"role": "assistant", "content": text}, cut_off)
