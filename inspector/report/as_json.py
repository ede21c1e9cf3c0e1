"""The report for scripts. Its keys are a contract: add to them, rename none."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from msgspec.structs import asdict

from inspector.analysis.result import Analysis, Finding
from inspector.report.disclosure import Disclosure
from inspector.report.prose import HIT_RATE_DEFINITION, verdict

SCHEMA = 1
_DIFFERENCES = 20


def summary(analysis: Analysis, shown: Disclosure) -> dict[str, Any]:
    size = analysis.cache.block_size
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "requests": len(analysis.outcomes),
        "prompt_tokens": analysis.prompt_tokens,
        "cached_tokens": analysis.cached_tokens,
        "hit_rate": _rate(analysis.hit_rate),
        "hit_rate_definition": HIT_RATE_DEFINITION,
        "estimated": analysis.estimated,
        "leading_block_misses": len(analysis.leading_misses),
        "avoidable_leading_block_misses": sum(outcome.cause is not None for outcome in analysis.leading_misses),
        "early_breaks": len(analysis.early_breaks),
        "verdict": verdict(analysis),
        "uncached_tokens": asdict(analysis.ledger),
        "findings": [_finding(finding, shown) for finding in analysis.findings],
        "hit_rate_after_all_fixes": _rate(analysis.hit_rate_after_fixes),
        "capacity_curve": [{"num_blocks": blocks, "hit_rate": _rate(rate)} for blocks, rate in analysis.capacity.curve],
        "hit_rate_ceiling": _rate(analysis.capacity.ceiling),
        "num_blocks_for_95_percent": analysis.capacity.enough_blocks,
        "routers": [
            {"router": router.name, "hit_rate": _rate(router.hit_rate), "busiest_replica": _rate(router.busiest)}
            for router in analysis.routers
        ],
        "tenants": [
            {
                "tenant": shown.tenant(tenant.salt) if shown.redact and tenant.salt else tenant.salt,
                "requests": tenant.requests,
                "prompt_tokens": tenant.prompt_tokens,
                "cached_tokens": tenant.cached_tokens,
                "hit_rate": _rate(tenant.cached_tokens / tenant.prompt_tokens),
            }
            for tenant in analysis.tenants()
        ],
        "timing_side_channel": [{"index": hit, "hit_on": source} for hit, source in analysis.exposures],
        "model": analysis.model,
        "tokenizer": analysis.tokenizer,
        "inputs": [{"file": given.file, "formats": given.formats} for given in analysis.inputs],
        "order": "time" if analysis.by_time else "input",
        "cache": analysis.cache.rules,
        "block_size": size,
        "num_blocks": analysis.cache.num_blocks,
        "replicas": analysis.cache.replicas,
        "router": analysis.cache.router if analysis.routers else None,
        "evicted_blocks": analysis.evictions,
        "shared_prefixes": [
            {"requests": prefix.requests, "tokens": prefix.blocks * size, "first_index": prefix.example}
            for prefix in analysis.shared_prefixes
        ],
        "warnings": analysis.warnings,
        "skipped": [{"file": s.place.file, "line": s.place.line, "reason": shown.reason(s)} for s in analysis.skipped],
    }
    if comparison := analysis.comparison:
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


def _rate(rate: float | None) -> float | None:
    return None if rate is None else round(rate, 6)


def _finding(finding: Finding, shown: Disclosure) -> dict[str, Any]:
    return {
        "kind": finding.cause.kind,
        "where": finding.cause.where,
        "title": finding.cause.title,
        "application": None if finding.application is None else finding.application + 1,
        "requests": len(finding.losses),
        "examples": finding.examples,
        "lost_tokens": finding.lost_tokens,
        "evidence": list(map(str, shown.evidence(finding))),
        "evidence_from": finding.quoted,
        "advice": finding.cause.advice,
        "detail": finding.detail,
        "hit_rate_after_fix": _rate(finding.hit_rate_after_fix),
    }


def per_request(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for outcome in analysis.outcomes.values():
        place = outcome.prompt.request.place
        line: dict[str, Any] = {
            "index": outcome.index,
            "prompt_tokens": outcome.prompt_tokens,
            "cached_tokens": outcome.cached_tokens,
            "matched_blocks": outcome.cached_tokens // analysis.cache.block_size,
            "leading_miss": outcome.leading_miss,
            "early_break": outcome.early_break,
            "cause": outcome.cause,
            "uncached_tokens": asdict(outcome.ledger),
            "evicted_by": outcome.evicted_by,
            "application": outcome.diagnosis.application + 1,
            "replica": outcome.replica,
            "file": place.file,
            "line": place.line,
        }
        if outcome.reported is not None:
            line["reported_cached_tokens"] = outcome.reported
        if outcome.ttft_ms is not None:
            line["ttft_ms"] = round(outcome.ttft_ms, 2)
        yield line
