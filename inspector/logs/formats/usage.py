"""A provider's own counts for one call. Providers differ in whether "input" includes what was cached."""

from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse

from msgspec import Struct, field
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.fields import Fields, at_path, label, mapping, unquoted, whole_number
from inspector.logs.request import Caveat, ExtraPass, Missing, Request, Tier

NO_PROMPT = Caveat("The log has no prompt for these.", partial=True)
_COUNTED_APART = Caveat(
    "More tokens are cached than the prompt has, so the two are added up, as in Anthropic's counts.",
    estimate=False,
)
_WRITTEN = ("cache_creation_input_tokens", "cache_write_input_tokens")
# A row of counts has one of these.
_FLAT_CACHED = ("cached_tokens", "cache_read_input_tokens", "cached_input_tokens")
# A record with none of these has no usage.
USAGE_KEYS = frozenset(
    {"usage", "usage_metadata", "meta_info", "timings", "cached_tokens", "prompt_eval_count", "output_length"}
    | {"usage.prompt_tokens", "usage.input_tokens", "usage.prompt_tokens_details.cached_tokens"}
)
# The values that change a price. Any other, such as `auto` or `default`, is the standard.
_TIERS = {
    "service_tier": ("batch", "flex", "priority", "ultrafast", "scale", "reserved"),
    "speed": ("fast",),
    "inference_geo": ("us",),
}
TIER_KEYS = frozenset({*_TIERS, "custom_id", "additional_model_request_fields"})
# Anthropic's counts for a call leave out these entries of its `iterations`.
_EXTRA_PASSES = ("compaction", "advisor_message")


class Usage(Struct, frozen=True):
    # All of the prompt, the cached tokens included.
    prompt: int | None = None
    cached: int | None = None
    output: int | None = None
    # Most tracers leave out a cached count of 0.
    omits_zero: bool = False
    # What a hosted cache wrote, and how much of that for its longer lifetime.
    written: int | None = None
    written_long: int | None = None
    # As `tier_in` gives it.
    tier: Fields = field(default_factory=dict)
    extra_passes: tuple[ExtraPass, ...] | None = None
    miss_reason: str | None = None


def count_in(record: Fields, *keys: str) -> int | None:
    for key in keys:
        if key in record and (count := whole_number(record[key])) is not None:
            return count
    return None


def usage_of(reply: Fields) -> Usage:
    usage, meta, timings = (_under(reply, key) for key in ("usage", "meta_info", "timings"))
    gemini = _under(reply, "usage_metadata")
    tier = tier_in(reply, mapping(reply.get("response_metadata")), usage or gemini)
    if (prompt := count_in(gemini, "prompt_token_count")) is not None:
        # Gemini leaves out a count of 0.
        read = count_in(gemini, "cached_content_token_count") or 0
        return Usage(prompt, read, count_in(gemini, "candidates_token_count"), tier=tier)
    # LangChain has that name too.
    usage = usage or gemini
    details = {**_under(usage, "input_token_details"), **_under(usage, "input_tokens_details")}
    details |= _under(usage, "prompt_tokens_details")
    reused, computed = count_in(timings, "cache_n"), count_in(timings, "prompt_n")
    cached_counts = (
        count_in(details, "cached_tokens", "cache_read", "priority_cache_read", "flex_cache_read"),
        count_in(usage, "cache_read_input_tokens", "prompt_cache_hit_tokens", "cached_tokens", "cached_input_tokens"),
        count_in(meta, "cached_tokens"),
        reused,
        count_in(reply, "cached_tokens", "prompt_eval_cached_count"),
    )
    prompt = count_in(usage, "prompt_tokens") or count_in(meta, "prompt_tokens") or _input_tokens(usage)
    # llama-server's streams and its own /completion route have no usage.
    prompt = prompt or (reused + computed if reused is not None and computed else count_in(reply, "prompt_eval_count"))
    output = count_in(usage, "completion_tokens", "output_tokens") or count_in(meta, "completion_tokens")
    output = output or count_in(reply, "output_length", "eval_count")
    written = count_in({**details, **usage}, *_WRITTEN, "cache_write_tokens", "cache_creation")
    written_long = _written_long({**details, **usage}) if written else None
    cached = next((count for count in cached_counts if count is not None), None)
    passes = tuple(_extra_passes(usage)) if "iterations" in usage else ()
    if passes and not prompt:
        # A call that only compacts has no counts but those of that pass.
        (prompt, cached, written, written_long), passes = passes[0].tokens, passes[1:]
    return Usage(prompt, cached, output, False, written, written_long, tier, passes or None, _miss_reason(reply))


def _miss_reason(reply: Fields) -> str | None:
    if "diagnostics" not in reply and "prompt_cache_diagnostics" not in reply:
        return None
    reason = at_path(reply, "diagnostics.cache_miss_reason.type") or at_path(reply, "prompt_cache_diagnostics.reason")
    return reason if isinstance(reason, str) else None


def _written_long(usage: Fields) -> int | None:
    if by_lifetime := _listed(usage, "cache_details"):
        return sum(count_in(part, "input_tokens") or 0 for part in by_lifetime if part.get("ttl") in ("1h", "12h"))
    # As Anthropic, LiteLLM and OpenAI name it. LangChain has the count among the other details.
    for key in ("cache_creation", "cache_creation_token_details", "cache_write_tokens_details"):
        usage = usage | _under(usage, key)
    return count_in(usage, "ephemeral_1h_input_tokens", "ttl_12h_tokens")


def _extra_passes(usage: Fields) -> Iterator[ExtraPass]:
    for entry in _listed(usage, "iterations"):
        if entry.get("type") in _EXTRA_PASSES and (prompt := _input_tokens(entry)):
            read, written = count_in(entry, "cache_read_input_tokens") or 0, count_in(entry, *_WRITTEN) or 0
            long = min(_written_long(entry) or 0, written)
            yield ExtraPass(label(entry.get("model"), "model"), (prompt, read, written, long))


def _listed(usage: Fields, key: str) -> list[Fields]:
    value = unquoted(usage.get(key))
    return list(map(mapping, value)) if isinstance(value, list) else []


def tier_in(*places: Fields) -> Fields:
    """The fields of `Tier` that these parts of a record name. Later parts win."""
    named: Fields = {}
    for place in filterfalse(TIER_KEYS.isdisjoint, places):
        given = mapping(place.get("additional_model_request_fields")) | place
        for key in _TIERS.keys() & given.keys():
            # Bedrock wraps the name in an object.
            name = str(mapping(given[key]).get("type", given[key])).lower()
            if (key, name) == ("service_tier", "fast"):
                # OpenAI's replies call it by its older name.
                name = "priority"
            named[key] = name if name in _TIERS[key] else None
        # Only a batch's lines have this id, and OpenAI's replies in them name the default tier.
        if "custom_id" in place:
            named["service_tier"] = "batch"
    return named


def with_tier(request: Request, named: Fields) -> Request:
    return replace(request, tier=replace(request.tier or Tier(), **named)) if named else request


def _under(record: Fields, key: str) -> Fields:
    """A data frame flattens it into dotted keys."""
    if key in record:
        return mapping(record[key])
    if (prefix := f"{key}.") not in " ".join(record):
        return {}
    return {name.removeprefix(prefix): value for name, value in record.items() if name.startswith(prefix)}


def _input_tokens(usage: Fields) -> int | None:
    """Anthropic and Bedrock count what they read from and wrote to their caches apart from the rest."""
    if (rest := count_in(usage, "input_tokens")) is None:
        return None
    written = count_in(usage, *_WRITTEN)
    return rest + (count_in(usage, "cache_read_input_tokens") or 0) + (written or 0)


def with_zeros(representatives: Iterable[Request]) -> Callable[[Request], Request]:
    """A cached count that is left out is 0 if another call to that model has a count. Otherwise it stays unknown."""
    counted_models = {r.model for r in representatives if r.omits_zero and r.reported_cached_tokens is not None}

    def filled(request: Request) -> Request:
        lacks = request.omits_zero and request.reported_cached_tokens is None and request.model in counted_models
        return replace(request, reported_cached_tokens=0) if lacks else request

    return filled


def matches(record: Fields) -> bool:
    """A reply, or a row of counts, with no prompt. Our own reports have such keys too, and are no log."""
    if "uncached_tokens" in record:
        return False
    replies = (record, response := mapping(record.get("response")), mapping(response.get("body")))
    return any(usage_of(reply).prompt for reply in replies) or not record.keys().isdisjoint(_FLAT_CACHED)


def read(record: Fields) -> list[Request]:
    if record.keys().isdisjoint(_FLAT_CACHED) or usage_of(record).prompt:
        return [Request(Missing(), caveats=(NO_PROMPT,))]
    if any(isinstance(cell, str) and cell.strip().lower() in ("total", "sum") for cell in record.values()):
        raise RequestError("The row is a total, and no call.")
    flat = usage_of({"usage": record})
    if flat.prompt is None or flat.cached is None:
        raise RequestError("Its counts of prompt and cached tokens must be whole numbers, in digits alone.")
    request = Request(Missing(), reported_cached_tokens=flat.cached, reported_written_tokens=flat.written)
    request = replace(request, reported_long_tokens=flat.written_long, extra_passes=flat.extra_passes)
    if flat.cached > flat.prompt:
        return [replace(request, reported_prompt_tokens=flat.prompt + flat.cached, caveats=(NO_PROMPT, _COUNTED_APART))]
    return [replace(request, reported_prompt_tokens=flat.prompt, caveats=(NO_PROMPT,))]
