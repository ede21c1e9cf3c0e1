"""A run that is gated on a baseline takes that report's cache, or the two rates would not compare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.cache.kinds import CACHE_KINDS
from engine.defaults import DEFAULT_MODEL
from inspector.config.choice import providers_by_model
from inspector.config.settings import HOSTED_CACHES, OF_A_SERVER, OF_LLAMA, OF_VLLM, Settings, under
from inspector.logs.log import Log

# An option that sets the same thing in another way.
_REPLACED_BY = {
    "offload_blocks": ("offload_memory",),
    "replicas": ("replica_field",),
    "num_blocks": ("cache_memory", "ctx_size"),
    "kv_groups": ("model",),
    "tokenizer": ("model",),
}


def with_baseline(settings: Settings, stored: Mapping[str, Any], log: Log) -> Settings:
    """`stored` is by the report's keys. Options override it, and those of another kind of cache override all of it."""
    cache = stored.get("cache")
    # A cache that only the baseline's own log chose gives way to one that this log shows.
    if not stored.get("cache_was_given") and (
        providers_by_model(settings, log) or (cache in HOSTED_CACHES and (log.server or log.own_server))
    ):
        return settings
    if cache in HOSTED_CACHES:
        return settings if settings.given(*OF_A_SERVER) else replace(settings, cache=settings.cache or cache)
    if cache not in CACHE_KINDS or settings.cache not in (None, cache):
        return settings
    if settings.given(*((*under(OF_VLLM), "cache_memory") if CACHE_KINDS[cache].has_slots else under(OF_LLAMA))):
        return settings
    taken = {name: value for name, value in stored.items() if value is not None and name != "cache_was_given"}
    # A report also states what nobody chose. Naming that would change the tokenizer's template, or the prices.
    if taken.get("tokenizer") == taken.get("model", DEFAULT_MODEL):
        del taken["tokenizer"]
    if taken.get("model") == DEFAULT_MODEL:
        del taken["model"]
    if taken.get("kv_groups") == "full" and "model" not in taken:
        del taken["kv_groups"]
    # The replicas that one log shows say nothing of another's.
    if taken.get("router") == "logged" or taken.get("replicas") == 1:
        taken.pop("router", None)
        taken.pop("replicas", None)
    if taken.pop("kv_unified", False):
        taken.pop("slots", None)
    kept = {name: value for name, value in taken.items() if not settings.given(name, *_REPLACED_BY.get(name, ()))}
    return replace(settings, **kept)
