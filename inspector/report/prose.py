"""What the reports say, whether in a terminal or on a page."""

from msgspec import Struct
from msgspec.structs import asdict

from inspector.analysis.capacity import ENOUGH
from inspector.analysis.finding import Finding, replay_text
from inspector.analysis.result import Analysis
from inspector.diagnosis.miss_report import Ledger, MissReport
from inspector.logs.format_names import TITLES
from inspector.wording import count, visible

HIT_RATE_DEFINITION = "cached prompt tokens over all prompt tokens, for the whole log, from a cold cache"

_LEDGER = {
    "first_seen": ("first seen", "text that no related prompt had sent"),
    "prompt_changed": ("prompt changed", "sent before, but now behind a change"),
    "block_rounding": ("block rounding", "matched, but short of a full block"),
    "evicted": ("evicted", "was cached, and had been pushed out"),
    "other_replica": ("other replica", "was cached on another replica"),
    "isolated": ("isolated", "was cached for another tenant"),
    "absent": ("absent", "was sent before, but was not cached yet"),
}


class LedgerRow(Struct, frozen=True):
    key: str
    name: str
    meaning: str
    tokens: int


def ledger_rows(ledger: Ledger) -> list[LedgerRow]:
    tokens = asdict(ledger)
    return [LedgerRow(key, *words, tokens[key]) for key, words in _LEDGER.items() if tokens[key]]


def settings(analysis: Analysis) -> list[str]:
    cache = analysis.cache
    pool = "unlimited blocks" if cache.num_blocks is None else count(cache.num_blocks, "block")
    facts = [f"{cache.kind.name} cache", f"{pool} of {count(cache.block_size, 'token')}"]
    if analysis.deployment.replicas > 1:
        facts.append(f"each of {analysis.deployment.replicas} replicas, {analysis.deployment.router} router")
    if cache.num_blocks is not None:
        facts.append(f"{analysis.evictions:,} evicted")
    lines = [" · ".join([*facts, "in time order" if analysis.by_time else "in file order"])]
    if engine := analysis.engine:
        lines.append(f"Measured with {visible(engine.model)} on {engine.device} in {engine.dtype}.")
    elif analysis.tokenizer:
        lines.append(f"Tokenized with {visible(analysis.tokenizer)}.")
    for given in analysis.inputs:
        taken = [TITLES[name] + (f" ({n:,})" if len(given.formats) > 1 else "") for name, n in given.formats.items()]
        lines.append(f"Read {visible(given.file)} as {' and '.join(taken) or 'holding no request'}.")
    return lines


def finding_facts(finding: Finding, analysis: Analysis) -> str:
    examples = ", ".join(f"#{index}" for index in finding.examples)
    share = finding.lost_tokens / analysis.prompt_tokens
    return (
        f"{finding.lost_tokens:,} tokens ({share:.1%}) in {count(len(finding.losses), 'request')}, such as {examples}"
    )


def after_fix(finding: Finding, analysis: Analysis) -> str | None:
    return replay_text(finding, analysis.hit_rate)


def has_applications(analysis: Analysis) -> bool:
    return any(report.diagnosis.application for report in analysis.reports.values())


def capacity_sentence(analysis: Analysis) -> str:
    capacity, cache = analysis.capacity, analysis.cache
    each = " on each replica" if analysis.deployment.replicas > 1 else ""
    size = f"{count(capacity.enough_blocks, 'block')} ({capacity.enough_blocks * cache.block_size:,} tokens){each}"
    return f"{size} reach {ENOUGH:.0%} of the ceiling of {capacity.ceiling:.1%}."


def exposure_sentence(analysis: Analysis) -> str | None:
    if not analysis.exposures:
        return None
    hit, source = analysis.exposures[0]
    return (
        f"{count(len(analysis.exposures), 'request')} hit on another user's text beyond the common system prompt, "
        f"as #{hit} did on #{source}. In one unsalted cache, first-token time tells a user what another has sent. "
        "If they must not learn that, give each a cache_salt; --tenant-field user shows what it costs."
    )


def miss_counts(analysis: Analysis) -> str:
    misses = analysis.leading_misses
    cold = sum(report.cause(analysis.confirmed) is None for report in misses)
    text = f"{len(misses):,} of {count(len(analysis.reports), 'prompt')}"
    return f"{text}: {cold:,} cold, {len(misses) - cold:,} avoidable" if misses else text


def why(report: MissReport, analysis: Analysis) -> str:
    cause = report.cause(analysis.confirmed)
    if cause and cause.kind == "eviction" and report.evicted_by is not None:
        return f"evicted by #{report.evicted_by}"
    return (cause.kind if cause else "cold" if report.leading_miss else "").replace("_", " ")
