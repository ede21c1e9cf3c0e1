"""What a record of any format may carry beside its prompt: partition, time, sampling, reply and usage."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from engine.errors import RequestError
from engine.sequence import SlotOptions
from inspector.logs import times
from inspector.logs.errors import NotServed
from inspector.logs.fields import Fields, at_path, fields, first, label, mapping, tokens, unquoted, whole_number
from inspector.logs.formats import own_server, providers, replies
from inspector.logs.formats.usage import TIER_KEYS, USAGE_KEYS, Usage, tier_in, usage_of, with_tier
from inspector.logs.request import (
    AFTER_RESTART,
    CACHING_OFF,
    PROXY_LOG,
    RESTARTED,
    CacheOptions,
    Caveat,
    Hashes,
    Missing,
    Request,
    Tokens,
)
from inspector.logs.server_facts import SERVER, facts_in, settings_of
from inspector.logs.truncation import texts

TIMES = ("timestamp", "@timestamp", "start_time", "arrival_time", "created_at", "created", "ts", "time", "date")
_ADAPTERS = ("lora_name", "lora_request.lora_name", "lora_path", "adapter")
_USERS = ("user", "user_id", "safety_identifier", "metadata.user_id", "tenant", "tenant_id")
_SESSIONS = ("session_id", "conversation_id", "metadata.session_id", "prompt_cache_key")
_RELEASES = (
    *("release", "app_version", "client_version", "service.version", "version"),
    *("metadata.release", "metadata.app_version", "metadata.version"),
)
_SAMPLING = ("max_tokens", "temperature", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos")
_SAMPLING_KEYS = frozenset({*_SAMPLING, "max_completion_tokens", "max_output_tokens", "stop_sequences"})
# A record with none of these says nothing of its model, partition, sender or sampling.
_SENDER_KEYS = _SAMPLING_KEYS | {
    "model",
    "url",
    "anthropic_version",
    "cache_salt",
    "extra_key",
    "id_slot",
    "cache_prompt",
    *TIER_KEYS,
    *(path.partition(".")[0] for path in _ADAPTERS + _USERS + _SESSIONS + _RELEASES),
}
_OPTION_KEYS = frozenset({"n", "echo", "prompt_logprobs", "return_logprob"})
# A record with none of these has no reply to read.
REPLY_KEYS = USAGE_KEYS | {
    *("response", "choices", "candidates", "output", "completion", "error"),
    *("status_code", "http_status", "status"),
    *("output_token_ids", "output_ids", "prompt_token_ids"),
}
# Gemini, Bedrock and Azure name the model there, and not in the body.
MODEL_IN_URL = re.compile(r"/models/([^/:]+):|/(?:model|deployments)/([^/]+)/")
_UNSET: tuple[object, ...] = (None, {})

_UNREAD_REPLY = Caveat("The reply is in no known shape, so its blocks are not cached here.", estimate=False)
STUB_USAGE = Caveat("Usage that does not fit its prompt, as a mock's is, was not used.", estimate=False)
# Text has about 4 characters for a token, and even runs of spaces have fewer than this.
_MOST_CHARS_A_TOKEN = 20
_STATUS_KEYS = ("status_code", "http_status", "status")
_ERROR_KEYS = ("code", "object", "type", "__type")
_FAILURES = ("failure", "failed", "error", "errored", "Exception")
_MOST_BREAKPOINTS = 4
_ANSWER_KEYS = ("choices", "candidates", "content", "output", "completion", "output_token_ids", "output_ids")


def with_metadata(requests: list[Request], record: Fields) -> list[Request]:
    """Fills only what the requests lack, so that an inner record wins over its wrapper."""
    logged_time = first(record, *TIMES)
    found: dict[str, Any] = {"time": times.seconds(logged_time)}
    if "duration_ms" in record or "ttft_ms" in record:
        found |= {"duration": times.span(record.get("duration_ms")), "ttft": times.span(record.get("ttft_ms"))}
        found["proxied"] = PROXY_LOG in record and found["duration"] is not None
    if not _SENDER_KEYS.isdisjoint(record):
        found |= {
            "model": _model(record),
            "provider": providers.of_request(record),
            "adapter": _name(record, _ADAPTERS),
            "user": _name(record, _USERS),
            "session": _name(record, _SESSIONS),
            "release": _name(record, _RELEASES),
            "sampling": _sampling(record),
            "slot_options": _slot_options(record),
            "tier": tier_in(record),
        }
    if "url" in record and not found["provider"]:
        has_marks = any(request.hosted and request.hosted.breakpoints for request in requests)
        found["provider"] = providers.by_route(record["url"], found["model"], has_marks)
    if not _OPTION_KEYS.isdisjoint(record):
        found["cache_options"] = _cache_options(record)
    if "request_id" in record and isinstance(request_id := record["request_id"], str | int):
        found["call_id"] = "request", str(request_id)
    if isinstance(custom_id := record.get("custom_id"), str | int):
        found["custom_id"] = str(custom_id)
    caveats = [times.UNREADABLE] if logged_time not in (None, "") and found["time"] is None else []
    # A reply and its usage belong to one request, and not to each turn of a transcript.
    if len(requests) == 1 and not REPLY_KEYS.isdisjoint(record):
        _read_response(record, requests[0], found, caveats)
    if PROXY_LOG in record and (server := facts_in(record.get(SERVER))):
        found["replica"], found["server"] = server.upstream, settings_of(server)
        if record.get(RESTARTED) is True:
            caveats.append(AFTER_RESTART)
        # A hit shows that the proxy's word is out of date.
        if server.caching_off and not found.get("reported_cached_tokens"):
            found["reported_cached_tokens"] = 0
            caveats.append(CACHING_OFF)
    if tier := found.pop("tier", None):
        # Here the wrapper wins. It has the reply, and a call is not always served in the tier that it asked for.
        requests = [with_tier(request, tier) for request in requests]
    if PROXY_LOG in record and logged_time:
        # The proxy saw when it came. A time in its body is whatever the client put there.
        requests = [replace(request, time=None) for request in requests]
    if "cache_salt" in record or "extra_key" in record:
        salts = _salts(record, len(requests))
        requests = [_salted(request, *both) for request, both in zip(requests, salts, strict=True)]
    return [_filled(request, found, caveats) for request in requests]


def _salts(record: Fields, num_prompts: int) -> list[tuple[str | None, ...]]:
    """SGLang keeps requests apart by either of two fields, and takes a list of each for a batch."""
    columns = []
    for name in ("cache_salt", "extra_key"):
        value = record.get(name)
        if isinstance(value, list) and len(value) != num_prompts:
            raise RequestError(f"{name} must be a string, or a list with one for each prompt.")
        columns.append([label(salt, name) for salt in (value if isinstance(value, list) else [value] * num_prompts)])
    return list(zip(*columns, strict=True))


def _salted(request: Request, salt: str | None, key: str | None) -> Request:
    if request.salt:
        return request
    if not key:
        return replace(request, salt=salt)
    return replace(request, salt=f"{salt or ''} extra_key={key}".lstrip(), salt_without_key=salt or "")


def _cache_options(record: Fields) -> CacheOptions | None:
    def is_true(name: str) -> bool:
        return str(record.get(name)).lower() == "true"

    # vLLM takes -1 for the whole vocabulary. In its reply, `prompt_logprobs` is the list of them.
    of_prompt = -1 if record.get("prompt_logprobs") == -1 else whole_number(record.get("prompt_logprobs"))
    start = whole_number(record.get("logprob_start_len")) if is_true("return_logprob") else None
    # Beside a prompt alone, `n` may well be a row's number.
    samples = 1 if _SENDER_KEYS.isdisjoint(record) else whole_number(record.get("n")) or 1
    if samples == 1 and of_prompt is None and start is None and not is_true("echo"):
        return None
    # In a chat it is a flag.
    logprobs = 1 if is_true("logprobs") else whole_number(record.get("logprobs"))
    return CacheOptions(samples, is_true("stream"), is_true("echo"), logprobs, of_prompt, start is not None, start)


def _model(record: Fields) -> str | None:
    if (named := record.get("model")) is not None:
        return None if isinstance(named, dict) else label(named, "model")
    in_url = MODEL_IN_URL.search(str(record.get("url", "")).partition("?")[0])
    return label(unquote(in_url[1] or in_url[2]), "model") if in_url else None


def _filled(request: Request, found: dict[str, Any], caveats: list[Caveat]) -> Request:
    lacking = {}
    for name, value in found.items():
        # A flag is unset while it is false, but a count or a time of 0 is set.
        if value is not None and (value is True or getattr(request, name) in _UNSET):
            lacking[name] = value
    if caveats:
        lacking["caveats"] = (*request.caveats, *(caveat for caveat in caveats if caveat not in request.caveats))
    return replace(request, **lacking)


def _name(record: Fields, paths: tuple[str, ...]) -> str | None:
    if record.keys().isdisjoint(_first_steps(paths)):
        return None
    for path, step in zip(paths, _first_steps(paths), strict=True):
        if step in record and isinstance(value := at_path(record, path), str | int):
            return label(value, "")
    return None


@cache
def _first_steps(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path.partition(".")[0] for path in paths)


def _slot_options(record: Fields) -> SlotOptions | None:
    """llama-server takes an `id_slot` of -1 for none. In its reply, that field is the slot that it chose."""
    pinned = None if "timings" in record else whole_number(record.get("id_slot"))
    options = SlotOptions(pinned, str(record.get("cache_prompt")).lower() != "false")
    return None if options == SlotOptions() else options


def _sampling(record: Fields) -> dict[str, Any]:
    if _SAMPLING_KEYS.isdisjoint(record):
        return {}
    given = {key: record.get(key) for key in _SAMPLING}
    given["max_tokens"] = first(record, "max_completion_tokens", "max_output_tokens") or given["max_tokens"]
    given["stop"] = record.get("stop_sequences") or given["stop"]
    return {key: value for key, value in given.items() if value is not None}


def without_stub_usage(request: Request) -> Request:
    """A mock's usage is no size. A real one can be that small too, where a provider trimmed or compacted a prompt."""
    size = request.reported_prompt_tokens
    if not size or request.reported_cached_tokens or request.reported_written_tokens or request.extra_passes:
        return request
    if sum(map(len, texts(request))) <= _MOST_CHARS_A_TOKEN * size:
        return request
    return as_stubbed(request)


def as_stubbed(request: Request) -> Request:
    return replace(request.without_usage(), omits_zero=False, caveats=(*request.caveats, STUB_USAGE))


def has_one_usage(requests: Iterable[Request]) -> bool:
    """Whether our proxy saw prompts of different lengths all get the very same counts, which only a mock gives."""
    counts, lengths = set[tuple[int | None, ...]](), set[int]()
    for request in requests:
        counts.add((request.reported_prompt_tokens, request.reported_cached_tokens, request.reported_written_tokens))
        if len(counts) > 1 or not request.reported_prompt_tokens or request.is_partial or not request.proxied:
            return False
        lengths.add(sum(map(len, texts(request))))
    return max(lengths, default=0) - min(lengths, default=0) > _MOST_CHARS_A_TOKEN


def _is_failure(status: object) -> bool:
    return 400 <= (whole_number(status) or 0) < 600 or str(status).endswith(_FAILURES)


def _flat_id(record: Fields) -> object:
    """The id of a record that is itself a reply. Any other record's may be a conversation's, or a row's number."""
    return record.get("id") if "choices" in record or record.get("type") == "message" else record.get("response_id")


def _read_response(record: Fields, request: Request, found: dict[str, Any], caveats: list[Caveat]) -> None:
    logged = replies.whole(record.get("response"))
    response = fields(logged, "response") if isinstance(logged, dict) else {}
    statuses = [part.get(key) for part in (record, response) for key in _STATUS_KEYS]
    if isinstance(body := unquoted(response.get("body")), dict):
        response = fields(body, "response.body")
    # A flat record has these fields at its top.
    reply = {**record, **response}
    usage = usage_of(reply)
    # A stream can end in an error after its prompt was computed. The proxy itself tells what was not served.
    has_failed = reply.get("error") or any(map(_is_failure, (*statuses, *map(response.get, _ERROR_KEYS))))
    # A request that is refused for its breakpoints stays, as that is a finding.
    is_overmarked = 400 in statuses and request.hosted and len(request.hosted.breakpoints) > _MOST_BREAKPOINTS
    if has_failed and not (is_overmarked or usage.prompt or PROXY_LOG in record or any(map(reply.get, _ANSWER_KEYS))):
        raise NotServed("The server answered with an error.")
    if not usage.prompt and 0 in map(mapping(reply.get("usage")).get, ("prompt_tokens", "input_tokens")):
        # Only a mock counts no tokens at all, and its cached count says nothing either.
        usage = Usage()
        caveats.append(STUB_USAGE)
    found["reported_cached_tokens"], found["reported_prompt_tokens"] = usage.cached, usage.prompt
    found["reported_written_tokens"], found["reported_long_tokens"] = usage.written, usage.written_long
    found["output_length"], found["miss_reason"] = usage.output, usage.miss_reason
    found["tier"], found["extra_passes"] = usage.tier, usage.extra_passes
    found["served_by"] = own_server.server_of(reply, logged)
    if isinstance(reply_id := first(response, "id", "response_id") if response else _flat_id(record), str):
        found["call_id"] = "reply", reply_id
    if found["served_by"] == own_server.LLAMA_SERVER:
        found["prefill_seconds"] = times.span(at_path(reply, "timings.prompt_ms"))
    if found["time"] is None:
        # Recorders blank it with a 0.
        found["time"] = times.seconds(first(response, "created", "created_at", "create_time")) or None
    if found.get("model") is None:
        # Not for a prompt that is replayed: a reply may name its model otherwise than the next request does.
        names = ("model_version", "model") if isinstance(request.prompt, Missing) else ("model_version",)
        found["model"] = _name(reply, names)
    if not found["served_by"]:
        found["provider"] = providers.of_reply(request.model or found["model"], reply) or found.get("provider")
    ids = reply.get("prompt_token_ids") or at_path(reply.get("choices"), "[0].prompt_token_ids")
    if ids and not isinstance(request.prompt, Tokens | Hashes):
        found["server_ids"] = tokens(ids, "prompt_token_ids")
    if not isinstance(request.prompt, Missing) or "custom_id" in record:
        try:
            found["output"] = replies.output_of(reply, response, logged if response else record.get("response"))
        except RequestError:
            caveats.append(_UNREAD_REPLY)
