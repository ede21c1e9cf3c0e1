"""The report for scripts. Its keys are a contract: add to them, rename none."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from statistics import median
from typing import Any

from inspector.analysis.finding import Finding
from inspector.analysis.result import Analysis
from inspector.analysis.usage import Reported, reported
from inspector.diagnosis.miss_report import Confirmed, Ledger, MissReport
from inspector.logs.format_names import ENVELOPES, OWN_APIS
from inspector.logs.log import Log
from inspector.logs.request import TYPED, Request, Skipped
from inspector.logs.times import date_of
from inspector.report.disclosure import Disclosure
from inspector.report.overview_json import of_finding, of_overview
from inspector.report.prose import HIT_RATE_DEFINITION
from inspector.report.verdict import verdict

SCHEMA = 1
_OF_A_SERVER = ("hit_rate_ceiling", "num_blocks_for_95_percent", "size_for_95_percent", "kv_groups", "block_size")
_TOTALS = ("requests", "prompt_tokens", "cached_tokens", "hit_rate")


def summary(analysis: Analysis, shown: Disclosure) -> dict[str, Any]:
    cache, capacity, size = analysis.cache, analysis.capacity, analysis.cache.block_size
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "basis": "replay",
        "requests": analysis.num_requests,
        "prompt_tokens": analysis.prompt_tokens,
        "cached_tokens": analysis.cached_tokens,
        "hit_rate": rate(analysis.hit_rate),
        "hit_rate_definition": HIT_RATE_DEFINITION,
        "estimated": analysis.estimated,
        "leading_block_misses": len(analysis.leading_misses),
        "avoidable_leading_block_misses": analysis.avoidable_leading_misses,
        "early_breaks": len(analysis.early_breaks),
        "verdict": verdict(analysis),
        "uncached_tokens": analysis.ledger.lines(),
        "findings": [
            _finding(finding, shown) | of_finding(finding, analysis.overview) for finding in analysis.findings
        ],
        "hit_rate_after_all_fixes": rate(after.hit_rate) if (after := analysis.prompts.after_fixes) else None,
        "saved_tokens_after_all_fixes": analysis.prompts.saved_tokens,
        "compactions": {
            "requests": len(analysis.prompts.compactions),
            "lost_tokens": sum(analysis.prompts.compactions.values()),
        },
        "unexplained_tokens": analysis.unexplained_tokens,
        "capacity_curve": [capacity.sizes.as_json(at) | {"hit_rate": rate(share)} for at, share in capacity.curve],
        "hit_rate_ceiling": rate(capacity.ceiling),
        "num_blocks_for_95_percent": capacity.sizes.blocks(capacity.enough),
        "size_for_95_percent": capacity.sizes.as_json(capacity.enough) | {"flag": capacity.sizes.flag(capacity.enough)},
        "preemptions": analysis.preemptions,
        "recomputed_tokens": analysis.recomputed_tokens,
        "routers": [
            {"router": router.name, "hit_rate": rate(router.hit_rate), "busiest_replica": rate(router.busiest)}
            for router in analysis.routers
        ],
        "tenants": [
            {
                "tenant": shown.tenant(tenant.salt) if shown.redact and tenant.salt else tenant.salt,
                "requests": tenant.requests,
                "prompt_tokens": tenant.prompt_tokens,
                "cached_tokens": tenant.cached_tokens,
                "hit_rate": rate(tenant.cached_tokens / tenant.prompt_tokens),
            }
            for tenant in analysis.tenants()
        ],
        "timing_side_channel": [{"index": hit, "hit_on": source} for hit, source in analysis.exposures],
        "model": analysis.model,
        "tokenizer": analysis.tokenizer,
        "cache": cache.kind.name,
        "cache_rules": cache.kind.release,
        "kv_groups": ",".join(map(str, cache.groups)),
        "block_bytes": cache.block_bytes,
        "max_num_seqs": cache.max_num_seqs,
        "max_num_batched_tokens": cache.max_num_batched_tokens,
        "step_ms": analysis.deployment.step_ms,
        "block_size": size,
        "num_blocks": cache.num_blocks,
        "replicas": analysis.deployment.replicas,
        "router": analysis.deployment.router if analysis.routers else None,
        "evicted_blocks": analysis.evictions,
        "shared_prefixes": [
            {"requests": prefix.requests, "tokens": prefix.blocks * size, "first_index": prefix.example}
            for prefix in analysis.shared_prefixes
        ],
        "warnings": analysis.warnings,
        **of_log(analysis.log, analysis.skipped, shown),
    }
    report |= of_overview(analysis.overview, shown, analysis.prompts.saved_cost)
    if analysis.hosted:
        report |= dict.fromkeys(_OF_A_SERVER)
        report["written_tokens"] = sum(one.counts.written for one in analysis.reports.values())
    if rules := cache.slots:
        report["slots"] = rules.count
        report["cache_ram"] = -1 if rules.ram_mib is None else rules.ram_mib
        report["slot_prompt_similarity"], report["cache_reuse"] = rules.similarity, rules.reuse
    if analysis.step_range:
        half, twice = map(rate, analysis.step_range)
        report["step_ms_range"] = {"hit_rate_at_half": half, "hit_rate_at_twice": twice}
    if comparison := analysis.comparison:
        report["reported"] = {
            "requests": comparison.requests,
            "prompt_tokens": comparison.reported_prompt_tokens,
            "cached_tokens": comparison.reported_tokens,
            "hit_rate": rate(comparison.reported_rate),
            "agrees": comparison.agrees,
            "predicted_cached_tokens": comparison.predicted_tokens,
            "differing_requests": comparison.num_differing,
            "largest_differences": [
                {"index": o.index, "cached_tokens": o.cached_tokens, "reported_cached_tokens": o.reported}
                for o in comparison.differing
            ],
        }
    report |= _beyond_the_replay(analysis, report.get("reported", {}))
    if analysis.engine:
        hits, misses = analysis.first_token_times(hit=True), analysis.first_token_times(hit=False)
        report["engine"] = {
            "device": analysis.engine.device,
            "dtype": analysis.engine.dtype,
            "median_hit_ttft_ms": round(median(hits), 2) if hits else None,
            "median_miss_ttft_ms": round(median(misses), 2) if misses else None,
        }
    return report


def _beyond_the_replay(analysis: Analysis, compared: dict[str, Any]) -> dict[str, Any]:
    """The server's counts that no prediction stands against: of calls with no prompt, or with no cached count."""
    log = analysis.log
    if compared and all(call.reported_cached_tokens is None for call in log.promptless):
        return {}
    has_counts = any(request.reported_prompt_tokens for request in log.representatives)
    total = reported(chain(log.requests if has_counts else (), log.promptless))
    if compared:
        return {"reported": compared | {key: uncompared(total)[key] for key in _TOTALS}}
    if total.cached_tokens is None:
        of_files = [given for given in log.inputs if given.reported_prompt_tokens]
        requests, tokens = (
            sum(sum(g.formats.values()) for g in of_files),
            sum(g.reported_prompt_tokens for g in of_files),
        )
        total = Reported(total.requests + requests, total.prompt_tokens + tokens, None)
        # For the other formats, programs count on a number of cached tokens wherever there is this key.
        if not any(name in ENVELOPES or name in OWN_APIS for given in log.inputs for name in given.formats):
            return {}
    return {"reported": uncompared(total)} if total.requests else {}


def uncompared(total: Reported) -> dict[str, Any]:
    counts = total.requests, total.prompt_tokens, total.cached_tokens, rate(total.hit_rate)
    unknown: dict[str, Any] = {
        "agrees": None,
        "predicted_cached_tokens": None,
        "differing_requests": 0,
        "largest_differences": [],
    }
    return dict(zip(_TOTALS, counts, strict=True)) | unknown


def of_log(log: Log, skipped: Sequence[Skipped], shown: Disclosure) -> dict[str, Any]:
    return {
        "inputs": [
            {"file": given.file, "formats": given.formats}
            | ({"passed_over": given.passed_over} if given.passed_over else {})
            for given in log.inputs
        ],
        "files_passed_over": len(log.other_files),
        "order": "time" if log.by_time else "input",
        "skipped": [{"file": s.place.file, "line": s.place.line, "reason": shown.reason(s)} for s in skipped],
        "skipped_records": len(skipped) + log.unlisted,
    }


def rate(share: float | None) -> float | None:
    return None if share is None else round(share, 6)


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
        "hit_rate_after_fix": rate(finding.hit_rate_after_fix),
        "saved_tokens": finding.saved_tokens,
        "model_sees": finding.model_sees,
        "scaled_from_requests": finding.scaled_from,
    }


def per_request(reports: Iterable[MissReport], confirmed: Confirmed, block_size: int) -> Iterator[dict[str, Any]]:
    """For `analyze` and `replay` alike."""
    for miss in reports:
        request, cause = miss.prompt.request, miss.cause(confirmed)
        line: dict[str, Any] = {
            "index": miss.index,
            "prompt_tokens": miss.prompt_tokens,
            "cached_tokens": miss.cached_tokens,
            "matched_blocks": miss.cached_tokens // block_size,
            "leading_miss": miss.leading_miss,
            "early_break": miss.early_break,
            "cause": cause and cause.kind,
            "uncached_tokens": miss.ledger.lines(),
            "evicted_by": miss.evicted_by,
            "application": miss.diagnosis.application + 1,
            "replica": miss.replica,
            **origin(request),
        }
        if miss.hosted_counts:
            line["written_tokens"], line["matched_blocks"] = miss.hosted_counts.written, 0
        if miss.preemptions:
            line["preemptions"], line["recomputed_tokens"] = miss.preemptions, miss.recomputed_tokens
        if miss.reported is not None:
            line["reported_cached_tokens"] = miss.reported
        if miss.ttft_ms is not None:
            line["ttft_ms"] = round(miss.ttft_ms, 2)
        yield line


def all_requests(analysis: Analysis) -> Iterator[dict[str, Any]]:
    lines = per_request(analysis.reports.values(), analysis.confirmed, analysis.cache.block_size)
    return heapq.merge(lines, map(unreplayed, analysis.log.promptless), key=itemgetter("index"))


def origin(request: Request) -> dict[str, Any]:
    date, place = date_of(request), None if request.place == TYPED else request.place
    return {
        "file": place and place.file,
        "line": place and place.line,
        "time": date.isoformat() if date else request.time,
        "model": request.model,
        "session": request.session,
    }


def unreplayed(request: Request) -> dict[str, Any]:
    line = {
        "index": request.index,
        **dict.fromkeys(("prompt_tokens", "cached_tokens", "matched_blocks"), 0),
        **dict.fromkeys(("leading_miss", "early_break"), False),
        "cause": None,
        "uncached_tokens": Ledger().lines(),
        **dict.fromkeys(("evicted_by", "application", "replica")),
        **origin(request),
    }
    cached = request.reported_cached_tokens
    return line if cached is None else line | {"reported_cached_tokens": cached}
