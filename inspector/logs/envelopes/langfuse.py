"""Langfuse's exports: a trace with its observations, a page of its API, or a row for each observation."""

from collections.abc import Hashable, Iterable, Iterator

from engine.errors import RequestError
from inspector.logs import times
from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver
from inspector.logs.envelopes.traced import TracedSpan, body_of, innermost, response_of, usage_from
from inspector.logs.fields import Fields, at_path, first, label, mapping, objects, rows, unquoted, whole_number
from inspector.logs.formats.usage import Usage, count_in, tier_in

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
        return any(matches(mapping(row)) for row in page[:1])
    if isinstance(listed := record.get("observations"), list):
        return "trace" in record or "project_id" in record or any(map(_is_observation, map(mapping, listed[:1])))
    return _is_observation(record) or {"bookmarked", "input"} <= record.keys()


def _is_observation(record: Fields) -> bool:
    return record.get("type") in _TYPES and "start_time" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    spans: dict[Hashable, TracedSpan] = {}
    for place, record in records:
        for trace, observation in _observations(record):
            key = str(observation.get("trace_id")), str(observation.get("id", len(spans)))
            parent = key[0], str(observation.get("parent_observation_id"))
            call = _call(place.line, trace, observation)
            spans[key] = TracedSpan(parent, call, observation.get("type") in _BOUNDARIES)
    return innermost(spans)


def _observations(record: Fields) -> Iterator[tuple[Fields, Fields]]:
    for item in rows(record):
        listed = item.get("observations", None if "bookmarked" in item else [item])
        # A list of traces has at most their observations' ids.
        if listed is None or isinstance(at_path(listed, "[0]"), str):
            raise RequestError("This is a Langfuse trace without its calls. Export the observations.")
        for observation in objects(listed, "observations"):
            yield mapping(item.get("trace")) or item, observation


def _call(line: int, trace: Fields, observation: Fields) -> Entry | None:
    model = first(observation, "model", "provided_model_name")
    if observation.get("type") not in ("GENERATION", "EMBEDDING"):
        return None
    if observation["type"] == "EMBEDDING" or "embed" in str(model):
        return PassedOver.NO_GENERATION
    usage, start = _usage(observation), observation.get("start_time")
    if observation.get("level") == "ERROR" and not usage.prompt:
        return PassedOver.FAILED
    body = body_of(observation.get("input"))
    if body and "messages" in body:
        parameters = {"tools": at_path(observation, "metadata.tools"), **mapping(observation.get("model_parameters"))}
        body = {**{key: unquoted(parameters[key]) for key in _BESIDE_MESSAGES if key in parameters}, **body}
    facts = {
        "model": model,
        "timestamp": start,
        "duration_ms": times.between(start, observation.get("end_time")),
        "ttft_ms": times.between(start, observation.get("completion_start_time")),
        "session_id": observation.get("session_id") or trace.get("session_id"),
        "release": trace.get("release") or trace.get("version") or observation.get("version"),
        "user": observation.get("user_id") or trace.get("user_id"),
        **tier_in(mapping(observation.get("model_parameters"))),
    }
    thread = None if facts["session_id"] else label(observation.get("trace_id"), "traceId")
    key = (str(observation.get("trace_id")), str(observation["id"])) if "id" in observation else None
    source = {**trace, **observation, "trace": trace}
    response = response_of(observation.get("output"))
    return ModelCall(line, body, response, None, facts, usage, thread=thread, id=key, source=source)


def _usage(observation: Fields) -> Usage:
    details = mapping(observation.get("usage_details")) or mapping(observation.get("usage"))
    rest = count_in(details, "input", "input_tokens", "prompt_tokens")
    rest = rest or count_in(observation, "input_usage", "prompt_tokens") or 0
    output, cached = count_in(details, "output", "output_tokens"), count_in(details, *_CACHED)
    counts = {key: whole_number(value) or 0 for key, value in details.items() if key not in ("input", "input_tokens")}
    # Langfuse sums every kind of input for its total. Where the total does not, `input` has them all already.
    others = sum(count for key, count in counts.items() if "input" in key)
    outputs = sum(count for key, count in counts.items() if "output" in key)
    is_whole = counts.get("total") in (rest + (output or 0), rest + outputs) and rest >= others
    prompt = rest if is_whole else rest + others
    return usage_from(prompt or None, cached, count_in(details, *_WRITTEN), output)
