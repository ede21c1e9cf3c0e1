"""The report for scripts. Its keys are a contract: add to them, rename none."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from inspector.analysis.result import Analysis

SCHEMA = 1
_DIFFERENCES = 20
HIT_RATE_DEFINITION = "cached prompt tokens over all prompt tokens, for the whole log, from a cold cache"


def summary(analysis: Analysis) -> dict[str, Any]:
    size = analysis.cache.block_size
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "requests": len(analysis.outcomes),
        "prompt_tokens": analysis.prompt_tokens,
        "cached_tokens": analysis.cached_tokens,
        "hit_rate": round(analysis.hit_rate, 6),
        "hit_rate_definition": HIT_RATE_DEFINITION,
        "estimated": analysis.estimated,
        "leading_block_misses": len(analysis.leading_misses),
        "model": analysis.model,
        "tokenizer": analysis.tokenizer,
        "inputs": [{"file": given.file, "formats": given.formats} for given in analysis.inputs],
        "order": "time" if analysis.by_time else "input",
        "cache": analysis.cache.rules,
        "block_size": size,
        "num_blocks": analysis.cache.num_blocks,
        "evicted_blocks": analysis.evictions,
        "shared_prefixes": [
            {"requests": prefix.requests, "tokens": prefix.blocks * size, "first_index": prefix.example}
            for prefix in analysis.shared_prefixes
        ],
        "warnings": analysis.warnings,
        "skipped": [{"file": s.place.file, "line": s.place.line, "reason": s.reason} for s in analysis.skipped],
    }
    if comparison := analysis.comparison():
        report["reported"] = {
            "requests": comparison.requests,
            "cached_tokens": comparison.reported_tokens,
            "predicted_cached_tokens": comparison.predicted_tokens,
            "differing_requests": len(comparison.differing),
            "largest_differences": [
                {"index": o.index, "cached_tokens": o.cached_tokens, "reported_cached_tokens": o.reported}
                for o in comparison.differing[:_DIFFERENCES]
            ],
        }
    if analysis.engine:
        hits, misses = analysis.first_token_times(hit=True), analysis.first_token_times(hit=False)
        report["engine"] = {
            "device": analysis.engine.device,
            "dtype": analysis.engine.dtype,
            "median_hit_ttft_ms": round(median(hits), 2) if hits else None,
            "median_miss_ttft_ms": round(median(misses), 2) if misses else None,
        }
    return report


def per_request(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for outcome in analysis.outcomes.values():
        place = outcome.prompt.request.place
        line: dict[str, Any] = {
            "index": outcome.index,
            "prompt_tokens": outcome.prompt_tokens,
            "cached_tokens": outcome.cached_tokens,
            "matched_blocks": outcome.cached_tokens // analysis.cache.block_size,
            "leading_miss": outcome.leading_miss is not None,
            "cause": outcome.leading_miss.cause if outcome.leading_miss else None,
            "file": place.file,
            "line": place.line,
        }
        if outcome.reported is not None:
            line["reported_cached_tokens"] = outcome.reported
        if outcome.ttft_ms is not None:
            line["ttft_ms"] = round(outcome.ttft_ms, 2)
        yield line
