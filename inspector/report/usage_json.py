"""The report from usage alone, for scripts. It has a replay's keys too, with null or nothing for what is unknown."""

from collections.abc import Iterator
from typing import Any

from inspector.analysis.usage import Drop, UsageAnalysis
from inspector.diagnosis.miss_report import Ledger
from inspector.report import as_json, usage_prose
from inspector.report.disclosure import Disclosure
from inspector.report.overview_json import of_overview

_EMPTY = ("findings", "capacity_curve", "routers", "tenants", "timing_side_channel", "shared_prefixes")
_ZERO = ("leading_block_misses", "avoidable_leading_block_misses", "early_breaks", "evicted_blocks")
_UNKNOWN = (
    *("hit_rate_after_all_fixes", "hit_rate_ceiling", "num_blocks_for_95_percent"),
    *("model", "tokenizer", "cache", "block_size", "num_blocks", "replicas", "router"),
)


def summary(analysis: UsageAnalysis, shown: Disclosure) -> dict[str, Any]:
    total = analysis.reported
    report = {
        "schema": as_json.SCHEMA,
        "basis": "usage",
        "requests": len(analysis.calls),
        "prompt_tokens": total.prompt_tokens,
        "cached_tokens": total.cached_tokens,
        "hit_rate": as_json.rate(total.hit_rate),
        "hit_rate_definition": usage_prose.DEFINITION,
        "estimated": True,
        "verdict": usage_prose.verdict(analysis),
        "cache_drops": [shown.with_session(_drop(drop)) for drop in analysis.drops],
        "uncached_tokens": Ledger().lines() | {"unknown": total.prompt_tokens - (total.cached_tokens or 0)},
        **{key: [] for key in _EMPTY},
        **dict.fromkeys(_ZERO, 0),
        **dict.fromkeys(_UNKNOWN),
        "warnings": analysis.warnings,
        **of_overview(analysis.overview, shown),
        **as_json.of_log(analysis.log, analysis.log.skipped, shown),
    }
    return report | ({"reported": as_json.uncompared(total)} if total.requests else {})


def _drop(drop: Drop) -> dict[str, Any]:
    return {
        "index": drop.request.index,
        "previous_index": drop.previous.index,
        "fell": drop.fell,
        "prompt_tokens": drop.request.reported_prompt_tokens,
        "cached_tokens": drop.request.reported_cached_tokens,
        "previous_cached_tokens": drop.previous.reported_cached_tokens,
        "lost_tokens": drop.lost_tokens,
        "gap_seconds": drop.gap_seconds and round(drop.gap_seconds, 3),
        "signs": list(map(usage_prose.sign_key, drop.signs)),
        **as_json.origin(drop.request),
    }


def per_request(analysis: UsageAnalysis) -> Iterator[dict[str, Any]]:
    signs = {drop.request.index: list(map(usage_prose.sign_key, drop.signs)) for drop in analysis.drops}
    for call in sorted(analysis.calls, key=lambda call: call.index):
        prompt, cached = call.reported_prompt_tokens or 0, call.reported_cached_tokens or 0
        line: dict[str, Any] = as_json.unreplayed(call) | {"prompt_tokens": prompt, "cached_tokens": cached}
        line["uncached_tokens"]["unknown"] = max(prompt - cached, 0)
        yield line | ({"cache_drop": signs[call.index]} if call.index in signs else {})
