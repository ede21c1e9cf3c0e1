"""Calls as tracers record them: nested in each other, in a framework's shape, and often with parts left out."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs import times
from inspector.logs.envelopes.call import Entry, ModelCall, PassedOver, requests_of
from inspector.logs.fields import Fields, literal_as_json, mapping, unquoted
from inspector.logs.formats.frameworks import is_framework_message
from inspector.logs.formats.responses import NO_HISTORY
from inspector.logs.formats.usage import Usage
from inspector.logs.request import Caveat, Missing, Text
from inspector.logs.truncation import CUT, is_short, texts

_UNKNOWN = Caveat("These prompts are logged in a shape that is not read here.", partial=True)
_SHORT = Caveat(
    "The log has only part of these prompts: it lacks the history, the system prompt or the tools.", partial=True
)
_FLAT = Caveat("These prompts are logged as plain text, so no chat template is applied.")
# The usual limits on an attribute's length. A text that is cut there has no mark.
_ATTRIBUTE_LIMITS = (4095, 4096, 8192, 16_384, 32_768, 65_536)


class TracedSpan(NamedTuple):
    parent: Hashable
    # None for a span that is no call to a model.
    call: Entry | None
    # Whether it is a tool or an agent. A call inside such a span is separate from any call around it.
    is_boundary: bool = False


def innermost(spans: Mapping[Hashable, TracedSpan]) -> Iterator[Entry]:
    """One call is often traced at two or three levels, and the innermost is nearest to what was sent."""
    wrappers = {key: _wrapper(key, spans) for key, span in spans.items() if span.call is not None}
    inside = Counter(wrappers.values())
    entries = []
    for key, wrapper in wrappers.items():
        if not inside[key]:
            entry = spans[key].call
            # A loop of parents has no innermost span, so this ends.
            while inside[wrapper] == 1 and wrapper is not None:
                entry, inside[wrapper], wrapper = _filled(entry, spans[wrapper].call), 2, wrappers[wrapper]
            entries.append(entry)
    calls = [with_caveats(entry) for entry in entries if isinstance(entry, ModelCall)]
    yield from sorted(calls, key=lambda call: (call.line, times.seconds(call.facts.get("timestamp")) or 0))
    yield from (entry for entry in entries if isinstance(entry, PassedOver))


def _wrapper(key: Hashable, spans: Mapping[Hashable, TracedSpan]) -> Hashable:
    seen = {key}
    while (key := spans[key].parent) in spans and key not in seen and not spans[key].is_boundary:
        if spans[key].call is not None:
            return key
        seen.add(key)
    return None


def _filled(inner: Entry | None, outer: Entry | None) -> Entry | None:
    if not (isinstance(inner, ModelCall) and isinstance(outer, ModelCall)):
        return inner
    facts = {**outer.facts, **{key: value for key, value in inner.facts.items() if value is not None}}
    usage = inner.usage if inner.usage.prompt else outer.usage
    request, response = inner.request or outer.request, inner.response or outer.response
    return replace(inner, request=request, response=response, facts=facts, usage=usage)


def with_caveats(call: ModelCall) -> ModelCall:
    """Notes what a tracer cut or left out of the prompt. A call whose prompt cannot be read keeps its usage."""
    if call.request is None:
        return call
    try:
        request, *others = requests_of(call)
    except RequestError:
        return replace(call, request=None, caveats=(_UNKNOWN,))
    if others or isinstance(request.prompt, Missing):
        return call
    is_flat = isinstance(request.prompt, Text)
    if any(len(text) in _ATTRIBUTE_LIMITS or (is_flat and text.startswith(("[{", '{"'))) for text in texts(request)):
        return replace(call, caveats=(*call.caveats, CUT))
    caveats = (*call.caveats, _FLAT) if is_flat else call.caveats
    # A chained call is short by right.
    return replace(
        call, caveats=(*caveats, _SHORT) if NO_HISTORY not in request.caveats and is_short(request) else caveats
    )


def usage_from(prompt: int | None, cached: int | None, written: int | None, output: int | None) -> Usage:
    """By convention the prompt's count includes the other two. Some tracers copy Anthropic's, which does not."""
    apart = (cached or 0) + (written or 0)
    if prompt is not None and prompt < apart:
        prompt += apart
    return Usage(prompt, cached, output, omits_zero=True, written=written)


def body_of(logged: Any) -> Fields | None:
    """A request's body from whatever was logged as a call's input: a body, messages, items or text."""
    value = _structured(logged)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        # LangChain logs a batch of one.
        value = value[0]
    if not value:
        return None
    if isinstance(value, dict):
        return {"messages": [value]} if "role" in value else mapping(value)
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        are_messages = all("role" in item or is_framework_message(item) for item in value)
        return {"messages" if are_messages else "input": value}
    return {"prompt": value}


def response_of(logged: Any) -> Any:
    """A provider's reply from whatever was logged as a call's output."""
    value = _structured(logged)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        is_message = "role" in value[0] and "type" not in value[0]
        return {"message": value[0]} if is_message or is_framework_message(value[0]) else {"output": value}
    if isinstance(value, dict) and "usage" not in value and ("role" in value or is_framework_message(value)):
        return {"message": value}
    return value or None


def _structured(logged: Any) -> Any:
    """JSON in a string, also twice over, or Python's notation for it."""
    if isinstance(logged, str) and logged.startswith(('"[', '"{')):
        parsed = unquoted(f"[{logged}]")
        logged = parsed[0] if isinstance(parsed, list) else logged
    value = unquoted(logged)
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        with contextlib.suppress(ValueError):
            return literal_as_json(value)
    return value
