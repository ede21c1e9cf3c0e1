"""Cost, the timeline and groups, for scripts."""

from datetime import UTC, datetime
from typing import Any

from inspector.analysis.finding import Finding
from inspector.analysis.overview import Overview, Part
from inspector.logs.times import date_of, is_relative
from inspector.report.disclosure import Disclosure
from inspector.report.overview_prose import start_of


def money(amount: float | None) -> float | None:
    return None if amount is None else round(amount, 9)


def of_overview(overview: Overview, shown: Disclosure, saved_cost: float | None = None) -> dict[str, Any]:
    report: dict[str, Any] = {}
    if cost := overview.cost:
        report["cost"] = {
            "total": money(cost.total),
            "without_cache": money(cost.without_cache),
            "saved_by_all_fixes": money(saved_cost),
            "per_1000_requests": money(1000 * cost.total / cost.requests),
            "requests": cost.requests,
            "reported_requests": cost.reported_requests,
            "unpriced_models": cost.unpriced_models,
            "prices": "given" if cost.is_given else "genai-prices",
        }
    if prefill := overview.prefill:
        report["prefill"] = {
            "seconds": round(prefill.seconds_per_token * prefill.computed_tokens, 3),
            "seconds_without_cache": round(prefill.seconds_per_token * prefill.prompt_tokens, 3),
            "tokens_per_second": round(1 / prefill.seconds_per_token, 1),
        }
    if overview.timeline:
        report["timeline"] = [{"start": _start(start_of(part)), **_figures(part)} for part in overview.timeline]
        report["timeline_seconds"] = overview.bucket_seconds
    if overview.group_by:
        report["groups"] = [
            {"key": shown.group(overview.group_by, part.key), **_figures(part)} for part in overview.groups
        ]
    return report


def _start(time: float) -> str | float:
    return time if is_relative(time) or time >= 1e11 else datetime.fromtimestamp(time, UTC).isoformat()


def _figures(part: Part) -> dict[str, Any]:
    figures = {
        "requests": part.requests,
        "prompt_tokens": part.prompt_tokens,
        "cached_tokens": part.cached_tokens,
        "hit_rate": round(part.hit_rate, 6),
        "lost_tokens": part.lost_tokens,
        "cost": money(part.cost),
        "reported_hit_rate": part.reported_rate and round(part.reported_rate, 6),
    }
    return {key: value for key, value in figures.items() if value is not None}


def of_finding(finding: Finding, overview: Overview) -> dict[str, Any]:
    onset, prefill = finding.onset, overview.prefill
    date = date_of(onset.request) if onset else None
    saved = finding.saved_tokens
    return {
        "since": date.isoformat() if date else None,
        "since_index": onset.request.index if onset else None,
        "began_in_log": bool(onset and onset.before),
        "until_index": finding.until.index if finding.until else None,
        "release": onset.request.release if onset else None,
        "models": finding.models,
        "lost_cost": money(finding.lost_cost),
        "saved_cost": money(finding.saved_cost),
        "saved_seconds": round(saved * prefill.seconds_per_token, 3) if prefill and saved is not None else None,
    }
