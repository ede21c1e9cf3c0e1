"""OpenTelemetry spans, as OTLP, Jaeger and the SDKs write them. `otel_attributes` reads what they hold."""

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from inspector.logs import times
from inspector.logs.envelopes import otel_attributes
from inspector.logs.envelopes.call import Entry, Logged
from inspector.logs.envelopes.traced import TracedSpan, innermost
from inspector.logs.fields import Fields, at_path, first, mapping, objects, whole_number

_SIGNALS = ("resource_spans", "resource_metrics", "resource_logs")
# Its records have one of these.
KEYS = (*_SIGNALS, "batches", "trace", "data", "spans", "attributes", "tags")
# Each holds a list of spans, or of the next level down.
_LEVELS = ("resource_spans", "batches", "scope_spans", "instrumentation_library_spans", "data", "spans")
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
# These hold JSON of their own. Any other object among the attributes stands for dotted keys.
_WHOLE = ("json_schema", "arguments", "parameters", "invocation_parameters", "value", "messages", "definitions")


def matches(record: Fields) -> bool:
    if "attributes" in record or "tags" in record:
        return "span_id" in record or "span_id" in mapping(record.get("context"))
    if isinstance(record.get("trace"), dict):
        return matches(mapping(record["trace"]))
    if isinstance(listed := first(record, "data", "spans"), list):
        return any(matches(mapping(item)) for item in listed[:20])
    # A collector writes its other signals to the same file.
    return not record.keys().isdisjoint(_SIGNALS) or "resource" in mapping(at_path(record.get("batches"), "[0]"))


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    spans: dict[Hashable, TracedSpan] = {}
    for place, record in records:
        for resource, span in _spans(record, {}):
            ids = {**mapping(span.get("context")), **span}
            trace, parent = str(ids.get("trace_id")), first(span, "parent_span_id", "parent_id")
            key, parent = (trace, str(ids.get("span_id", len(spans)))), parent or at_path(span, "references[0].spanID")
            attributes = {**resource, **_attributes(span)}
            call = otel_attributes.call_of(place.line, key, attributes, _times(span), _has_failed(span, attributes))
            spans[key] = TracedSpan((trace, str(parent)), call, otel_attributes.is_boundary(attributes))
    return innermost(spans)


def _spans(record: Fields, resource: Fields) -> Iterator[tuple[Fields, Fields]]:
    """Each with the attributes of its service."""
    resource = _attributes(mapping(record.get("resource"))) or resource
    if key := next((key for key in _LEVELS if key in record), None):
        for inner in objects(record[key], key):
            yield from _spans(inner, resource)
    elif isinstance(record.get("trace"), dict):
        yield from _spans(mapping(record["trace"]), resource)
    else:
        yield resource, record


def _attributes(span: Fields) -> Fields:
    given = first(span, "attributes", "tags")
    if isinstance(given, list):
        found = {str(pair.get("key")): _value(pair.get("value")) for pair in objects(given, "attributes")}
    else:
        found = dict(_dotted("", given)) if isinstance(given, dict) else {}
    # Some instrumentations put a call's messages on an event.
    for at, event in enumerate(objects(span.get("events") or [], "events")):
        if event.get("name") == "gen_ai.client.inference.operation.details":
            found = {**_attributes(event), **found}
        elif role := _MESSAGE_EVENT.fullmatch(str(event.get("name"))):
            content = first(_attributes(event), "content", "gen_ai.event.content")
            if content:
                found |= {f"gen_ai.prompt.{at}.role": role[1], f"gen_ai.prompt.{at}.content": content}
    return found


def _dotted(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, dict) or (isinstance(value, list) and prefix.startswith("llm."))
    if is_nested and prefix[:-1].rpartition(".")[2] not in _WHOLE:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dotted(f"{prefix}{key}.", item)
    else:
        yield prefix[:-1], value


def _value(value: Any) -> Any:
    """OTLP wraps each in the name of its type."""
    if not isinstance(value, dict):
        return value
    kind, inner = next(iter(mapping(value).items()), ("", None))
    if kind == "array_value":
        return list(map(_value, objects(at_path(inner, "values") or [], "arrayValue")))
    if kind == "kvlist_value":
        return _attributes({"attributes": at_path(inner, "values")})
    return inner


def _times(span: Fields) -> Fields:
    start = first(span, "start_time_unix_nano", "start_time")
    duration = times.between(start, first(span, "end_time_unix_nano", "end_time"))
    if duration is None and (microseconds := whole_number(span.get("duration"))):
        duration = microseconds / 1000
    return {"timestamp": times.seconds(start), "duration_ms": duration}


def _has_failed(span: Fields, attributes: Fields) -> bool:
    status = first(mapping(span.get("status")), "code", "status_code") or span.get("status_code")
    return status == 2 or "ERROR" in f"{status}{attributes.get('otel.status_code')}" or attributes.get("error") is True
