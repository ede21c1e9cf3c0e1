"""Message content and tools in the OpenAI chat shape, which every chat format is brought into."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from hashlib import blake2b, shake_128
from itertools import chain, count, repeat
from operator import itemgetter
from typing import Any

from engine.errors import RequestError
from engine.text.chat import TEXT_FIELDS, TOOL_REFERENCE, Message
from engine.text.shared import SharedDict, once, shared
from inspector.logs.fields import Fields, fields, first, listed, objects
from inspector.logs.formats.marks import MARK, mark_of
from inspector.logs.request import LOGGED_AT, Caveat

# The true count depends on the model and the image's size.
MEDIA_TOKENS = 576
MEDIA = Caveat(f"Images, audio or files. Each is told apart by its content, and estimated at {MEDIA_TOKENS} tokens.")
PROVIDER_ONLY = Caveat(
    "Blocks or tools that only their provider can render, such as web search or encrypted reasoning. They are "
    "counted as their JSON, which is an estimate."
)

_MEDIA_KINDS = ("image", "audio", "video", "file", "document")
# The tokens that the name at the start of a stand-in for media takes, in most tokenizers.
_NAME_TOKENS = 16
# A stand-in for media, with its name first. A fix that moves one may lose some of its letters.
STAND_IN = re.compile(rf"(<[a-z]+ [0-9a-f]{{16}}>)(?:\s+[a-z]\b){{1,{MEDIA_TOKENS - _NAME_TOKENS}}}")
_LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))
# The parameters with which S3, CloudFront, Google Cloud, Azure and most others sign a link.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|expires|exp|signature|sig|token|policy|hmac|s[te]|sk[te])=[^&\s\"\\]*",
    re.IGNORECASE,
)
_SIGNED_MEDIUM = re.compile(rf" signed \w+>(?: [a-z]){{{MEDIA_TOKENS - _NAME_TOKENS}}}")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("ai", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
_TEXT_KEYS = ("content", "parts", "text", "value")
_MESSAGE_KEYS = frozenset({*_TEXT_KEYS, "role", "name", "id", "tool_call_id", "cache_control"})

Caveats = set[Caveat]
# From an object and its path to what it becomes.
Converter = Callable[[Fields, str, Caveats], Sequence[Fields]]


def as_json(item: Fields, caveats: Caveats) -> str:
    caveats.add(PROVIDER_ONLY)
    return json.dumps(_unmarked(item), ensure_ascii=False)


def _unmarked(item: Fields) -> Fields:
    return {key: value for key, value in item.items() if key != MARK}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def content(value: object, where: str, caveats: Caveats) -> str | list[dict[str, Any]]:
    """A string, or parts that are all text."""
    if value is None or isinstance(value, str):
        # A conversation's log repeats each message in every later turn.
        return sys.intern(value or "")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise RequestError(f"{where} must be a string or a list of parts.")
    return [
        (_reference(part) or text_part(part_text(part, f"{where}[{at}]", caveats))) | mark_of(part)
        for at, part in enumerate(value)
    ]


def _reference(part: object) -> dict[str, Any] | None:
    """A search's result names a deferred tool. A template may show its definition there; else its name stands in."""
    if not (isinstance(part, dict) and part.get("type") == TOOL_REFERENCE):
        return None
    name = str(first(part, "tool_name", "name") or "")
    return {"type": TOOL_REFERENCE, "name": name, "text": name}


def part_text(given: object, where: str, caveats: Caveats) -> str:
    if isinstance(given, str):
        return given
    part = fields(given, where)
    kind = str(part.get("type") or next((key for key in ("text", "image_url") if key in part), ""))
    if kind in TEXT_FIELDS:
        text = first(part, TEXT_FIELDS[kind], "content", "value") or ""
        if not isinstance(text, str):
            raise RequestError(f"{where}.{TEXT_FIELDS[kind]} must be a string.")
        return text
    source = fields(part["source"], f"{where}.source") if isinstance(part.get("source"), dict) else {}
    if source.get("type") == "text" and isinstance(source.get("data"), str):
        return str(source["data"])
    medium = next((medium for medium in _MEDIA_KINDS if medium in kind.split("_")), None)
    if medium is None:
        return as_json(part, caveats)
    caveats.add(MEDIA)
    # Its identity comes first, so that another image changes every key from here on.
    identity = json.dumps(_unmarked(part), sort_keys=True)
    name = blake2b(identity.encode(), digest_size=8)
    # Each letter is a token. The letters follow from its identity too, or two images would seem to share text.
    filler = shake_128(name.digest()).digest(MEDIA_TOKENS - _NAME_TOKENS).translate(_LETTERS).decode()
    label = name.hexdigest()
    if (link := _SIGNATURE.sub("", identity)) != identity:
        label = f"{blake2b(link.encode(), digest_size=8).hexdigest()} signed {label[:8]}"
    return f"<{medium} {label}> {' '.join(filler)}"


def unsigned(text: str) -> str:
    """Without the signatures of its links, which change while what they link to does not."""
    return _SIGNED_MEDIUM.sub(">", _SIGNATURE.sub("", text))


def tool_call(call_id: object, name: object, arguments: object) -> dict[str, Any]:
    call = {} if call_id is None else {"id": call_id}
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def role_of(message: Fields) -> object:
    """As a server would have been sent it."""
    role = message.get("role")
    return _ROLES.get(role.strip().lower(), role.strip().lower()) if isinstance(role, str) else role


def chat_message(given: Fields, where: str, caveats: Caveats) -> Message:
    role, text = role_of(given), first(given, *_TEXT_KEYS)
    if text is None and role != "assistant" and (others := sorted(given.keys() - _MESSAGE_KEYS)):
        raise RequestError(f"{where} has no content; its other keys are {', '.join(others)[:80]}.")
    message = {
        **given,
        "role": role,
        "content": content(text, f"{where}.content", caveats),
        LOGGED_AT: sys.intern(f"{where}.content"),
    }
    if calls := tool_calls_in(given, where):
        message["tool_calls"] = calls
    return message


def tool_calls_in(given: Fields, where: str) -> list[Fields]:
    """A message's calls, from OpenAI's current field or its older `function_call`."""
    calls = objects(given.get("tool_calls") or [], f"{where}.tool_calls")
    if "function_call" in given:
        calls.append({"function": given["function_call"]})
    functions = [fields(call.get("function", call), f"{where}.tool_calls") for call in calls]
    return [
        tool_call(call.get("id"), function.get("name"), function.get("arguments")) | mark_of(call)
        for call, function in zip(calls, functions, strict=True)
    ]


def each_once(value: object, what: str, caveats: Caveats, convert: Converter) -> list[Fields]:
    """Converts each object of a list, unless that was done for an earlier record."""
    items = listed(value, what)
    results = list(map(_converted, items, count(), repeat(what), repeat(convert)))
    caveats.update(*filter(None, map(itemgetter(1), results)))
    return list(chain.from_iterable(map(itemgetter(0), results)))


@once
def _converted(item: object, at: int, what: str, convert: Converter) -> tuple[Sequence[Fields], tuple[Caveat, ...]]:
    where, caveats = f"{what}[{at}]", Caveats()
    made = convert(fields(item, where), where, caveats)
    return tuple(map(shared, made)) if isinstance(item, SharedDict) else made, tuple(caveats)


def tools(value: object, caveats: Caveats) -> tuple[dict[str, Any], ...]:
    """From the nested OpenAI shape, the flat one, or Anthropic's."""
    return tuple(each_once(value, "tools", caveats, _tool)) if value else ()


def _tool(tool: Fields, where: str, caveats: Caveats) -> list[Fields]:
    function = fields(tool.get("function", tool), f"{where}.function")
    if tool.get("type", "function") in ("function", "custom"):
        schema = first(function, "parameters", "input_schema")
    else:
        function = {"name": tool.get("name", tool["type"]), "description": as_json(tool, caveats)}
        schema = {"type": "object", "properties": {}}
    kept: Fields = {key: function[key] for key in ("name", "description", "strict") if key in function}
    if (deferred := function.get("defer_loading", tool.get("defer_loading"))) is not None:
        kept["defer_loading"] = deferred
    return [{"type": "function", "function": {**kept, "parameters": schema}} | mark_of(tool)]
