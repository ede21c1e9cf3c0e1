"""An analysis for scripts: its summary, and a line for each request."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from statistics import median

from inspector.analysis.finding import Conclusion, Drop, Finding
from inspector.analysis.result import Analysis
from inspector.analysis.sums import Sums
from inspector.diagnosis.ledger import UNKNOWN, Ledger
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.envelopes.call import PassedOver
from inspector.logs.request import TYPED, Request
from inspector.logs.store import StoredRequests
from inspector.logs.times import date_of, is_relative
from inspector.predict.protocol import CacheFacts
from inspector.report import prose, schema
from inspector.report.plan import edits_of
from inspector.report.redactor import Redactor
from inspector.report.schema import Json, Summary
from inspector.report.verdict import verdict


def rounded(number: float | None, digits: int = 6) -> float | None:
    return None if number is None else round(number, digits)


def summarize(analysis: Analysis, redactor: Redactor) -> Summary:
    history, sums, found, log = analysis.history, analysis.sums, analysis.conclusion, analysis.log
    lengths_only = analysis.overview.lengths_only.prompt_tokens
    avoidable, first_seen = history.leading_misses.split(found.confirmed)
    summary = Summary(
        basis=analysis.facts.basis,
        requests=analysis.num_requests,
        prompt_tokens=sums.prompt_tokens or lengths_only,
        cached_tokens=sums.cached_tokens if sums.prompt_tokens else None,
        hit_rate=rounded(sums.hit_rate) if sums.prompt_tokens else None,
        hit_rate_definition=prose.RATE_DEFINITIONS[analysis.facts.basis],
        estimated=analysis.estimated,
        leading_block_misses=len(avoidable) + len(first_seen),
        avoidable_leading_block_misses=len(avoidable),
        early_breaks=len(history.early_breaks),
        verdict=verdict(analysis),
        uncached_tokens=(history.ledger or Ledger({UNKNOWN: lengths_only})).as_json(),
        findings=[finding_summary(finding, redactor, analysis) for finding in found.findings],
        hit_rate_after_all_fixes=rounded(found.after_rewriting.hit_rate) if found.after_rewriting else None,
        hit_rate_after_plan=rounded(found.after_fixes.hit_rate) if found.after_fixes else None,
        saved_tokens_after_all_fixes=found.saved_tokens,
        compactions={"requests": len(found.compactions), "lost_tokens": sum(found.compactions.values())},
        unexplained_tokens=found.unexplained_tokens,
        preemptions=history.preemptions,
        recomputed_tokens=history.totals.recomputed_tokens,
        routers=[
            {"router": router.name, "hit_rate": rounded(router.hit_rate), "busiest_replica": rounded(router.busiest)}
            for router in analysis.routers
        ],
        tenants=[
            {"tenant": redactor.tenant(salt) if redactor.redact and salt else salt, **_counts(tenant)}
            for salt, tenant in analysis.overview.tenants.items()
        ],
        timing_side_channel=[{"index": hit, "hit_on": source} for hit, source in analysis.exposures],
        cache=analysis.facts.name,
        evicted_blocks=analysis.evicted_blocks,
        shared_prefixes=[
            {"requests": one.requests, "tokens": one.blocks * analysis.facts.block_size, "first_index": one.example}
            for one in analysis.shared_prefixes or ()
        ],
        warnings=list(map(redactor.message, analysis.warnings)),
        inputs=[
            {"file": given.file, "formats": given.formats}
            | ({"passed_over": given.passed_over} if given.passed_over else {})
            for given in log.inputs
        ],
        files_passed_over=len(log.other_files),
        duplicate_records=log.passed_over(PassedOver.REPEATED),
        order="time" if log.by_time else "input",
        skipped=[
            schema.SkippedRecord(file=skip.place.file, line=skip.place.line, reason=redactor.reason(skip))
            for skip in analysis.skipped
        ],
        skipped_records=analysis.num_skipped,
        **analysis.settings,
    )
    for key in ("model", "tokenizer"):
        # Null, and not a number, as `--baseline` would take that for a model's name.
        if redactor.model(getattr(summary, key)) != getattr(summary, key):
            setattr(summary, key, None)
    if since := log.since:
        summary.since = schema.Since(_start(since.seconds), since.calls_by_file.total(), since.files)
    if analysis.other_cache_error:
        summary.other_cache_error = redactor.message(analysis.other_cache_error)
    if analysis.other_cache:
        summary.other_cache = summarize(analysis.other_cache, redactor)
    _add_overview(summary, analysis, redactor)
    _add_optional_parts(summary, analysis, redactor)
    return summary


def _add_overview(summary: Summary, analysis: Analysis, redactor: Redactor) -> None:
    overview, whole, pricing = analysis.overview, analysis.overview.whole, analysis.history.pricing
    if pricing and whole.priced:
        summary.cost = schema.Cost(
            total=round(whole.cost, 9),
            without_cache=round(whole.cost_without_cache, 9),
            saved_by_all_fixes=rounded(analysis.conclusion.saved_cost, 9),
            per_month=rounded(overview.per_month(whole.cost), 9),
            per_1000_requests=round(1000 * whole.cost / whole.priced, 9),
            requests=whole.priced,
            reported_requests=whole.priced_as_reported,
            unpriced_models=list(map(redactor.message, overview.unpriced_models)),
            prices="given" if pricing.given else "genai-prices",
            estimated=bool(whole.price_guesses),
        )
    if each := overview.prefill_seconds_per_token:
        computed, every = whole.billed.prompt - whole.billed.read, whole.billed.prompt
        summary.prefill = schema.Prefill(round(each * computed, 3), round(each * every, 3), round(1 / each, 1))
    if overview.timeline:
        summary.timeline = [{"start": _start(time), **_figures(sums)} for time, sums in overview.timeline.items()]
        summary.timeline_seconds = overview.bucket_seconds
    for groups in overview.groups:
        named = (
            (redactor.group(key) if groups.is_private else redactor.model(key), sums)
            for key, sums in groups.sums.items()
        )
        rows = [{"key": key, **_figures(sums)} for key, sums in named]
        if groups is overview.groups[0]:
            summary.groups = rows
        else:
            summary.sessions = rows


def _add_optional_parts(summary: Summary, analysis: Analysis, redactor: Redactor) -> None:
    if capacity := analysis.capacity:
        sizes = capacity.sizes
        summary.capacity_curve = [sizes.as_json(size) | {"hit_rate": rounded(rate)} for size, rate in capacity.curve]
        summary.hit_rate_ceiling = rounded(capacity.ceiling)
        summary.num_blocks_for_95_percent = sizes.blocks(capacity.enough)
        summary.size_for_95_percent = {**sizes.as_json(capacity.enough), "flag": sizes.flag(capacity.enough)}
    summary.capacity_options = [
        {"option": way.key, "text": way.name, "hit_rate": rounded(way.hit_rate), "flag": way.flag or None}
        | {"replay_with": way.options, "estimated": way.is_estimate}
        for way in analysis.remedies
    ]
    if analysis.facts.offloads:
        summary.offload_tokens = analysis.history.offload_tokens
    if analysis.facts.bills_writes:
        summary.written_tokens = analysis.sums.written_tokens
    if analysis.step_range:
        _, half, twice = analysis.step_range
        summary.step_ms_range = {"hit_rate_at_half": rounded(half), "hit_rate_at_twice": rounded(twice)}
    if (drops := analysis.conclusion.drops) is not None:
        summary.cache_drops = [_drop(drop, redactor) for drop in drops]
    summary.diagnosis_disagreements = [
        {"index": one.request, "provider": one.theirs, "ours": one.ours} for one in analysis.disagreements
    ]
    if reported := _reported(analysis):
        summary.reported = reported
    if engine := analysis.engine:
        summary.engine = {"device": engine.device, "dtype": engine.dtype}
        for name, hit in (("median_hit_ttft_ms", True), ("median_miss_ttft_ms", False)):
            summary.engine[name] = round(median(times), 2) if (times := analysis.first_token_times(hit=hit)) else None


def _reported(analysis: Analysis) -> schema.Reported | None:
    whole, lengths = analysis.overview.whole, analysis.overview.lengths_only
    if not whole.reported:
        # Some agents count only a whole file's tokens.
        files = [given for given in analysis.log.inputs if given.reported_prompt_tokens]
        requests = lengths.requests + sum(sum(given.formats.values()) for given in files)
        tokens = lengths.prompt_tokens + sum(given.reported_prompt_tokens for given in files)
        return schema.Reported(requests=requests, prompt_tokens=tokens) if requests else None
    reported = schema.Reported(
        requests=whole.reported,
        prompt_tokens=whole.reported_prompt_tokens,
        cached_tokens=whole.reported_cached_tokens,
        hit_rate=rounded(whole.reported_rate),
    )
    if analysis.is_compared:
        sums = analysis.history.sums
        reported.agrees, reported.differing_requests = not sums.disagrees, sums.differing
        reported.predicted_cached_tokens = whole.predicted_cached_tokens
        reported.headline_hit_rate = rounded(whole.billed.read / whole.billed.prompt)
        reported.largest_differences = [
            {"index": report.index, "cached_tokens": report.cached_tokens, "reported_cached_tokens": report.reported}
            for report in analysis.history.differing
        ]
    return reported


def finding_summary(finding: Finding, redactor: Redactor, analysis: Analysis | None = None) -> schema.Finding:
    cause, onset = finding.cause, finding.onset
    date = date_of(onset.request) if onset else None
    return schema.Finding(
        kind=cause.kind,
        where=cause.where,
        title=cause.title,
        application=None if finding.application is None else finding.application + 1,
        requests=len(finding.losses),
        examples=tuple(finding.examples),
        lost_tokens=finding.lost_tokens,
        evidence=tuple(map(str, redactor.evidence(finding))),
        evidence_from=finding.quoted,
        advice=cause.advice,
        detail=finding.detail,
        hit_rate_after_fix=rounded(finding.hit_rate_after_fix),
        saved_tokens=finding.saved_tokens,
        model_sees=finding.model_sees,
        scaled_from_requests=finding.scaled_from,
        since=date.isoformat() if date else None,
        since_index=onset.request.index if onset else None,
        began_in_log=bool(onset and onset.before),
        until_index=finding.until.index if finding.until else None,
        release=onset.request.release if onset else None,
        models=tuple(map(redactor.message, finding.models)),
        lost_cost=rounded(finding.lost_cost, 9),
        saved_cost=rounded(finding.saved_cost, 9),
        saved_seconds=rounded(analysis.overview.prefill_seconds(finding.saved_tokens), 3) if analysis else None,
        from_server_counts=finding.is_shortfall,
        is_advisory=cause.is_advisory or (cause.kind == "under_minimum" and not finding.delta),
        is_compaction=finding.is_compaction,
        in_system_prompt=finding.in_system_prompt,
        hit_rate_after_step=rounded(finding.after_step.hit_rate) if finding.after_step else None,
        edits=tuple(
            schema.Edit(path=one.path, before=one.old, after=one.new)
            for one in edits_of(finding, analysis, redactor).edits
        ),
        edits_in=finding.example.logged.index if finding.example else None,
    )


def _counts(sums: Sums) -> Json:
    tokens = {"prompt_tokens": sums.prompt_tokens, "cached_tokens": sums.cached_tokens}
    return {"requests": sums.requests, **tokens, "hit_rate": rounded(sums.hit_rate)}


def _figures(sums: Sums) -> Json:
    figures = _counts(sums) | {"lost_tokens": sums.lost_tokens}
    if sums.priced:
        figures["cost"] = round(sums.cost, 9)
    if sums.reported:
        figures["reported_hit_rate"] = rounded(sums.reported_rate)
    return figures


def _start(time: float) -> str | float:
    return time if is_relative(time) or time >= 1e11 else datetime.fromtimestamp(time, UTC).isoformat()


def _origin(request: Request, redactor: Redactor) -> Json:
    date, place = date_of(request), None if request.place == TYPED else request.place
    return {
        "file": place and place.file,
        "line": place and place.line,
        "time": date.isoformat() if date else request.time,
        "model": redactor.model(request.model),
        # With `--tenant-field` it can be the salt.
        "session": redactor.group(request.session),
    }


def _drop(drop: Drop, redactor: Redactor) -> Json:
    return {
        "index": drop.request.index,
        "previous_index": drop.previous.index,
        "fell": drop.fell,
        "prompt_tokens": drop.request.reported_prompt_tokens,
        "cached_tokens": drop.request.reported_cached_tokens,
        "previous_cached_tokens": drop.previous.reported_cached_tokens,
        "lost_tokens": drop.lost_tokens,
        "gap_seconds": rounded(drop.gap_seconds, 3),
        "signs": drop.sign_keys,
        "cause": drop.cause and drop.cause.kind,
        "title": drop.cause and drop.cause.title,
        "lost_cost": rounded(drop.lost_cost, 9),
        **_origin(drop.request, redactor),
    }


def request_lines(
    reports: Iterable[MissReport], found: Conclusion, facts: CacheFacts, redactor: Redactor
) -> Iterator[Json]:
    """For `analyze` and `replay` alike."""
    drops = found.drops_by_index
    for report in reports:
        cause, is_replayed = found.cause_of(report), report.application is not None
        line: Json = {
            "index": report.index,
            "prompt_tokens": report.cached_tokens + sum(report.ledger.values()),
            "cached_tokens": report.cached_tokens,
            "matched_blocks": report.cached_tokens // facts.block_size if facts.is_own_server else 0,
            "leading_miss": report.leading_miss,
            "early_break": report.early_break,
            "cause": cause and cause.kind,
            "uncached_tokens": report.ledger.as_json(),
            "evicted_by": report.evicted_by,
            "application": report.application,
            "replica": report.replica if is_replayed else None,
            **_origin(report.request, redactor),
        }
        if facts.bills_writes and is_replayed:
            line["written_tokens"] = report.counts.written
        if facts.offloads:
            line["offload_tokens"] = report.offload_tokens
        if report.preemptions:
            line["preemptions"], line["recomputed_tokens"] = report.preemptions, report.recomputed_tokens
        if report.reported is not None:
            line["reported_cached_tokens"] = report.reported
        if report.ttft_ms is not None:
            line["ttft_ms"] = round(report.ttft_ms, 2)
        if report.request.miss_reason:
            line["provider_diagnosis"] = report.request.miss_reason
        if report.index in drops:
            line["cache_drop"] = drops[report.index].sign_keys
        yield line


def per_request(analysis: Analysis, redactor: Redactor) -> Iterator[Json]:
    requests = analysis.unreplayed
    if isinstance(requests, StoredRequests):
        unreplayed = map(MissReport.unreplayed, requests.sorted_by(requests.indexes))
    else:
        unreplayed = map(MissReport.unreplayed, sorted(requests, key=lambda request: request.index))
    reports = heapq.merge(analysis.history.values(), unreplayed, key=lambda report: report.index)
    return request_lines(reports, analysis.conclusion, analysis.facts, redactor)
