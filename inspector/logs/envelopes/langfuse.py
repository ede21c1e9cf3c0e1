"""Langfuse's exports: a trace with its observations, a page of its API, or a row for each observation."""

from collections.abc import Hashable, Iterable, Iterator

from engine.errors import RequestError
from inspector.logs import times
from inspector.logs.envelopes.call import Call, Entry, Logged, PassedOver
from inspector.logs.envelopes.traced import Span, body_of, innermost, response_of, usage_from
from inspector.logs.fields import Fields, at_path, first, label, mapping, objects, unquoted, whole_number
from inspector.logs.formats.usage import Usage, count_in

_BOUNDARIES = ("TOOL", "AGENT")
_TYPES = ("GENERATION", "SPAN", "EVENT", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL", *_BOUNDARIES)
# Each integration has its own names for these counts.
_CACHED = (
    *("input_cache_read", "input_cached_tokens", "cache_read_input_tokens", "prompt_details.cache_read"),
    *("input_cached", "cached_tokens", "cached_content_token_count", "input_priority_cache_read"),
)
_WRITTEN = ("input_cache_creation", "cache_creation_input_tokens", "prompt_details.cache_write")
_BESIDE_MESSAGES = ("tools", "system", "system_instruction", "instructions", "extra_body", "reasoning_effort")


def matches(record: Fields) -> bool:
    if isinstance(page := record.get("data"), list):
        return any(matches(mapping(one)) for one in page[:1])
    if isinstance(record.get("observations"), list):
        return (
            "trace" in record
            or "project_id" in record
            or any(map(_is_observation, map(mapping, record["observations"][:1])))
        )
    return _is_observation(record) or {"bookmarked", "input"} <= record.keys()


def _is_observation(record: Fields) -> bool:
    return record.get("type") in _TYPES and "start_time" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    spans: dict[Hashable, Span] = {}
    for place, record in records:
        for trace, one in _observations(record):
            key = str(one.get("trace_id")), str(one.get("id", len(spans)))
            parent = key[0], str(one.get("parent_observation_id"))
            spans[key] = Span(parent, _call(place.line, trace, one), one.get("type") in _BOUNDARIES)
    return innermost(spans)


def _observations(record: Fields) -> Iterator[tuple[Fields, Fields]]:
    for item in objects(record["data"], "data") if isinstance(record.get("data"), list) else [record]:
        listed = item.get("observations", None if "bookmarked" in item else [item])
        # A list of traces has at most their observations' ids.
        if listed is None or isinstance(at_path(listed, "[0]"), str):
            raise RequestError("This is a Langfuse trace without its calls. Export the observations.")
        yield from ((mapping(item.get("trace")) or item, one) for one in objects(listed, "observations"))


def _call(line: int, trace: Fields, one: Fields) -> Entry | None:
    model = first(one, "model", "provided_model_name")
    if one.get("type") not in ("GENERATION", "EMBEDDING"):
        return None
    if one["type"] == "EMBEDDING" or "embed" in str(model):
        return PassedOver.NO_GENERATION
    usage, start = _usage(one), one.get("start_time")
    if one.get("level") == "ERROR" and not usage.prompt:
        return PassedOver.FAILED
    body = body_of(one.get("input"))
    if body and "messages" in body:
        parameters = {"tools": at_path(one, "metadata.tools"), **mapping(one.get("model_parameters"))}
        body = {**{key: unquoted(parameters[key]) for key in _BESIDE_MESSAGES if key in parameters}, **body}
    facts = {
        "model": model,
        "timestamp": start,
        "duration_ms": times.between(start, one.get("end_time")),
        "ttft_ms": times.between(start, one.get("completion_start_time")),
        "session_id": one.get("session_id") or trace.get("session_id"),
        "release": trace.get("release") or trace.get("version") or one.get("version"),
        "user": one.get("user_id") or trace.get("user_id"),
    }
    thread = None if facts["session_id"] else label(one.get("trace_id"), "traceId")
    key = (str(one.get("trace_id")), str(one["id"])) if "id" in one else None
    source = {**trace, **one, "trace": trace}
    return Call(line, body, response_of(one.get("output")), None, facts, usage, thread=thread, id=key, source=source)


def _usage(one: Fields) -> Usage:
    details = mapping(one.get("usage_details")) or mapping(one.get("usage"))
    rest = count_in(details, "input", "input_tokens", "prompt_tokens") or count_in(one, "input_usage", "prompt_tokens")
    output, cached = count_in(details, "output", "output_tokens"), count_in(details, *_CACHED)
    counts = {key: whole_number(value) or 0 for key, value in details.items() if key not in ("input", "input_tokens")}
    # Langfuse sums every kind of input for its total. Where the total does not, `input` has them all already.
    others = sum(count for key, count in counts.items() if "input" in key)
    outputs = sum(count for key, count in counts.items() if "output" in key)
    is_whole = counts.get("total") in ((rest or 0) + (output or 0), (rest or 0) + outputs) and (rest or 0) >= others
    return usage_from((rest or 0) + others * (not is_whole) or None, cached, count_in(details, *_WRITTEN), output)
