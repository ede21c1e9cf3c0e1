"""A monitor's state as JSON, for `attach --json` and `replay --json`, and its requests for `replay --per-request`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from inspector.diagnosis.miss_report import MissReport
from inspector.report.redactor import Redactor
from inspector.report.summary import finding_summary, request_lines
from inspector.sources.monitor import Monitor
from inspector.view import duplicates, fleet
from inspector.view.findings import Ranking
from inspector.view.watched_cache import WatchedCache

SCHEMA = 1


def summary(monitor: Monitor) -> dict[str, Any]:
    sources, rankings = [], {watched: watched.ranking(watched.timeline.live)() for watched in monitor.caches}
    for stats in monitor.streams:
        caches = [_cache(watched, rankings[watched]) for watched in monitor.caches if watched.stats is stats]
        totals = {"resident_blocks": sum(cache["resident_blocks"] for cache in caches)}
        sources.append(
            {**asdict(stats), **totals, "partial": any(cache["partial"] for cache in caches), "caches": caches}
        )
    shared = duplicates.at_once([watched.timeline.live.pool.blocks for watched in monitor.replicas])
    counts = ("batches", "missed_batches", "malformed", "resident_blocks")
    return {
        "schema": SCHEMA,
        **{name: sum(source[name] for source in sources) for name in counts},
        "partial": any(source["partial"] for source in sources),
        "duplicated_blocks": shared.extra_copies,
        "findings": [
            finding
            for group in fleet.alike(monitor.replicas)
            for finding in _findings(fleet.ranking(group)() if len(group) > 1 else rankings[group[0]], group[0])
        ],
        "sources": sources,
    }


def per_request(monitor: Monitor) -> Iterator[dict[str, Any]]:
    """Replica by replica, the same lines as those of `analyze`."""
    for replica, watched in enumerate(monitor.replicas):
        view = watched.timeline.live
        reports = list(map(MissReport.unreplayed, view.unreplayed()))
        for prompt in view.prompts.values():
            if prompt.report:
                ttft_ms = None if view.source.predicts or view.source.only_reports else prompt.ttft_ms
                reports.append(replace(prompt.report, replica=replica, ttft_ms=ttft_ms))
        reports.sort(key=lambda report: report.index)
        found = watched.ranking(view)().conclusion
        yield from request_lines(reports, found, watched.setup.facts, Redactor(watched.encoder))


def _findings(ranking: Ranking, watched: WatchedCache) -> Any:
    redactor = Redactor(watched.encoder)
    return to_builtins([finding_summary(finding, redactor) for finding in ranking.findings])


def _cache(watched: WatchedCache, ranking: Ranking) -> dict[str, Any]:
    """None is unknown."""
    view = watched.timeline.live
    info, source, counted = view.info, view.source, view.counted
    forgotten = f"Findings are of the last {len(view.prompts):,} of {view.num_prompts:,} prompts."
    lacking = forgotten if len(view.prompts) < view.num_prompts else None
    return {
        "name": watched.id.name or "main",
        "block_size": info.block_size if info else None,
        "num_blocks": (info.num_blocks or None) if info else None,
        "resident_blocks": sum(block.content is not None for block in view.pool.blocks),
        "blocks_in_use": view.pool.in_use if source.refcounts else None,
        "evictions": view.pool.evictions,
        "median_lifetime_seconds": view.lifetime,
        "requests": view.num_prompts if source.requests else None,
        "hit_rate": view.cached_tokens / view.prompt_tokens if source.requests and view.prompt_tokens else None,
        "server_hit_rate": view.server_hit_rate,
        "server_hit_tokens": counted.by_tier if counted and counted.queried_tokens and watched.id.is_replica else None,
        "partial": view.incomplete or ("Nothing has arrived." if not watched.stats.batches else lacking),
        "cache": watched.setup.facts.name,
        "findings": _findings(ranking, watched),
    }
