"""A fleet's state as JSON, for `attach --json` and `replay --json`, and its requests for `replay --per-request`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from msgspec.structs import replace

from inspector.report import as_json
from inspector.sources.fleet import Fleet
from inspector.view import duplicates
from inspector.view.session import Session

SCHEMA = 1


def summary(fleet: Fleet) -> dict[str, Any]:
    sources = []
    for stats in fleet.streams:
        caches = [_cache(session) for session in fleet.sessions if session.stats is stats]
        totals = {"resident_blocks": sum(cache["resident_blocks"] for cache in caches)}
        sources.append(
            {**asdict(stats), **totals, "partial": any(cache["partial"] for cache in caches), "caches": caches}
        )
    shared = duplicates.at_once([session.timeline.live.pool.blocks for session in fleet.replicas])
    counts = ("batches", "missed_batches", "malformed", "resident_blocks")
    return {
        "schema": SCHEMA,
        **{name: sum(source[name] for source in sources) for name in counts},
        "partial": any(source["partial"] for source in sources),
        "duplicated_blocks": shared.extra_copies,
        "sources": sources,
    }


def per_request(fleet: Fleet) -> Iterator[dict[str, Any]]:
    """Replica by replica, the same lines as those of `analyze`."""
    for replica, session in enumerate(fleet.replicas):
        view, reports = session.timeline.live, []
        for prompt in sorted(view.prompts.values(), key=lambda prompt: prompt.id):
            if report := prompt.report:
                if prompt.reported:
                    request = replace(report.prompt.request, reported_cached_tokens=prompt.reported.cached_tokens)
                    report = replace(report, prompt=replace(report.prompt, request=request))
                reports.append(
                    replace(report, replica=replica, ttft_ms=None if view.source.predicts else prompt.ttft_ms)
                )
        session.confirm_causes()
        yield from as_json.per_request(reports, session.confirmed, view.info.block_size if view.info else 1)


def _cache(session: Session) -> dict[str, Any]:
    """None is unknown."""
    view = session.timeline.live
    info, source = view.info, view.source
    forgotten = f"Findings are of the last {len(view.prompts):,} of {view.num_prompts:,} prompts."
    lacking = forgotten if len(view.prompts) < view.num_prompts else None
    return {
        "name": session.pool.name or "main",
        "block_size": info.block_size if info else None,
        "num_blocks": (info.num_blocks or None) if info else None,
        "resident_blocks": sum(block.content is not None for block in view.pool.blocks),
        "blocks_in_use": view.pool.in_use if source.refcounts else None,
        "evictions": view.pool.evictions,
        "median_lifetime_seconds": view.lifetime,
        "requests": view.num_prompts if source.requests else None,
        "hit_rate": view.cached_tokens / view.prompt_tokens if source.requests and view.prompt_tokens else None,
        "server_hit_rate": view.server_hit_rate,
        "partial": view.incomplete or ("Nothing has arrived." if not session.stats.batches else lacking),
        "findings": [
            {
                "kind": finding.cause.kind,
                "where": finding.cause.where,
                "requests": len(finding.losses),
                "lost_tokens": finding.lost_tokens,
                "evidence": list(map(str, finding.cause.evidence)),
                "advice": finding.cause.advice,
            }
            for finding in session.ranking(view)().findings
        ],
    }
