"""What the reports say, whether in a terminal or on a page."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import asdict

from engine.cache.groups import groups_text
from inspector.analysis.capacity import ENOUGH
from inspector.analysis.finding import Finding, replay_text
from inspector.analysis.result import Analysis, Hosted
from inspector.analysis.sizes import memory_text
from inspector.diagnosis.miss_report import Ledger, MissReport
from inspector.logs.format_names import TITLES
from inspector.logs.log import Log
from inspector.report.overview_prose import cost_method, saved_time
from inspector.runtime.wording import count, span, visible

HIT_RATE_DEFINITION = "cached prompt tokens over all prompt tokens, for the whole log, from a cold cache"

_LEDGER = {
    "first_seen": ("first seen", "text that no related prompt had sent"),
    "prompt_changed": ("prompt changed", "sent before, but after text that changed"),
    "block_rounding": ("block rounding", "matched, but short of a full block"),
    "evicted": ("eviction", "was cached, and had been evicted"),
    "cleared": ("cleared", "was cached before the cache was reset"),
    "other_replica": ("routing", "was cached on another replica"),
    "isolated": ("isolation", "was cached for another tenant"),
    "not_kept": ("not kept", "computed, but no window or state was kept"),
    "overwritten": ("slot overwritten", "was in a slot that another request took"),
    "not_restored": ("slot not restored", "the server had it, and did not use it"),
    "absent": ("absent", "was sent before, but was not cached yet"),
    "expired": ("expiry", "was cached, and had lain unused too long"),
    "setting_changed": ("setting changed", "was cached under other settings"),
    "under_minimum": ("under minimum", "sent before, but too short to be cached"),
    "no_breakpoint": ("breakpoint", "sent before, but no mark in reach ended it"),
}
_HOSTED_LEDGER = {
    "block_rounding": ("rounding", "matched, but behind the last place that is cached"),
    "not_kept": ("not kept", "sent once before, and stored only now"),
}
_HOSTED_LIMITS = (
    "A log cannot tell what was cached before it began or by other traffic, how the provider routes, or what server "
    "tools read."
)


class LedgerRow(Struct, frozen=True):
    key: str
    name: str
    meaning: str
    tokens: int


def ledger_rows(ledger: Ledger, analysis: Analysis) -> list[LedgerRow]:
    tokens, lines = asdict(ledger), _LEDGER | (_HOSTED_LEDGER if analysis.hosted else {})
    return [LedgerRow(key, *words, tokens[key]) for key, words in lines.items() if tokens[key]]


def _cache_facts(analysis: Analysis) -> Iterator[str]:
    cache = analysis.cache
    yield f"{cache.kind.name} cache, by the rules of {cache.kind.release}"
    if rules := cache.slots:
        each = f" of {cache.fitting(cache.num_blocks):,} tokens" if cache.num_blocks else ""
        yield count(rules.count, "slot") + each + " in one buffer" * rules.unified
        ram = "an unlimited" if rules.ram_mib is None else f"{rules.ram_mib:,} MiB of" if rules.ram_mib else "no"
        yield f"{ram} RAM cache"
        yield f"similarity {rules.similarity:g}" + (f", --cache-reuse {rules.reuse}" if rules.reuse else "")
    else:
        pool = "unlimited blocks" if cache.num_blocks is None else count(cache.num_blocks, "block")
        memory = cache.num_blocks and analysis.capacity.sizes.bytes(cache.num_blocks)
        yield f"{pool} of {count(cache.block_size, 'token')}" + (f", {memory_text(memory)} per GPU" if memory else "")
    if (precision := analysis.deployment.precision) and cache.block_bytes:
        yield f"KV in {8 * precision.kv_bytes} bits"
        if precision.tensor_parallel_size > 1:
            yield f"over {precision.tensor_parallel_size} GPUs"
    if cache.is_hybrid:
        yield f"groups {groups_text(cache.groups)}"
    if analysis.deployment.replicas > 1:
        yield f"each of {analysis.deployment.replicas} replicas, {analysis.deployment.router} router"
    if cache.num_blocks is not None and not rules:
        yield f"{analysis.evictions:,} evicted"


def _schedule_facts(analysis: Analysis) -> Iterator[str]:
    cache, step_ms = analysis.cache, analysis.deployment.step_ms
    if step_ms:
        yield f"Requests arrive at their times, and a step takes {step_ms:g} ms"
    elif analysis.log.overlaps:
        yield "Requests overlap as their logged times say"
    else:
        yield f"One request at a time, in {'time' if analysis.log.by_time else 'file'} order"
    if cache.max_num_seqs and (step_ms or analysis.log.overlaps):
        yield f"at most {cache.max_num_seqs:,} at once"
    if cache.max_num_batched_tokens:
        yield f"{cache.max_num_batched_tokens:,} tokens a step"


def step_sentence(analysis: Analysis) -> str | None:
    if not (analysis.step_range and (step := analysis.deployment.step_ms)):
        return None
    half, twice = analysis.step_range
    return f"--step-ms is a guess: the rate is {half:.1%} at {step / 2:g} ms, and {twice:.1%} at {step * 2:g} ms."


def preemption_sentence(analysis: Analysis) -> str | None:
    if not analysis.preemptions:
        return None
    share = analysis.recomputed_tokens / analysis.prompt_tokens
    sentence = (
        f"Beyond these, {count(analysis.preemptions, 'preemption')} had {count(analysis.recomputed_tokens, 'token')} "
        f"({share:.1%}) computed a second time."
    )
    if analysis.deployment.step_ms is None:
        return f"{sentence} That is an estimate from the logged times. The server's own count is in its metrics."
    return sentence


def _hosted_facts(hosted: Hosted, release: str) -> Iterator[str]:
    every = {call.prompt.model: call.rules for call in hosted.calls.values()}
    for model, rules in islice(every.items(), 3):
        lifetime = span(rules.long_lifetime if rules.long_by_default else rules.lifetime)
        facts = f"caches from {rules.minimum:,} tokens, for {lifetime} by default"
        yield f"{rules.provider} cache, by {release} · {visible(model[:60]) or 'it'} {facts}"
    yield _HOSTED_LIMITS


def onsets(analysis: Analysis) -> list[tuple[int, float]]:
    """The number of each finding that began within the log, and the time."""
    began = (
        (number, one.onset.request.time)
        for number, one in enumerate(analysis.findings, 1)
        if one.onset and one.onset.before
    )
    return [(number, time) for number, time in began if time is not None]


def settings(analysis: Analysis) -> list[str]:
    if analysis.hosted:
        return [
            *_hosted_facts(analysis.hosted, analysis.cache.kind.release),
            *cost_method(analysis.overview),
            *inputs(analysis.log),
        ]
    lines = [" · ".join(_cache_facts(analysis)), " · ".join(_schedule_facts(analysis))]
    if engine := analysis.engine:
        lines.append(f"Measured with {visible(engine.model)} on {engine.device} in {engine.dtype}.")
    elif analysis.tokenizer:
        lines.append(f"Tokenized with {visible(analysis.tokenizer)}.")
    return lines + cost_method(analysis.overview) + inputs(analysis.log)


def inputs(log: Log) -> list[str]:
    lines = []
    if others := log.other_files:
        names = ", ".join(map(visible, others[:3])) + ", …" * (len(others) > 3)
        lines.append(f"Passed over {count(len(others), 'other file')}: {names}")
    for given in log.inputs:
        taken = [TITLES[name] + (f" ({n:,})" if len(given.formats) > 1 else "") for name, n in given.formats.items()]
        passed = " and ".join(count(number, noun) for noun, number in given.passed_over.items())
        what = (" and ".join(taken) or "holding no request") + f", passing over {passed}" * bool(passed)
        lines.append(f"Read {visible(given.file)} as {what}.")
    return lines


def finding_facts(finding: Finding, analysis: Analysis) -> str:
    examples = ", ".join(f"#{index}" for index in finding.examples)
    share = finding.lost_tokens / analysis.prompt_tokens
    return (
        f"{finding.lost_tokens:,} tokens ({share:.1%}) in {count(len(finding.losses), 'request')}, such as {examples}"
    )


def after_fix(finding: Finding, analysis: Analysis) -> str | None:
    text = replay_text(finding, analysis.hit_rate)
    return text and text + saved_time(finding, analysis.overview)


def has_applications(analysis: Analysis) -> bool:
    return any(analysis.tally.application_tokens)


def capacity_sentence(analysis: Analysis) -> str:
    capacity = analysis.capacity
    each = " on each replica" if analysis.deployment.replicas > 1 else ""
    flag = f": {flag}" if (flag := capacity.sizes.flag(capacity.enough)) else ""
    text = f"{capacity.sizes.text(capacity.enough)}{each} reach {ENOUGH:.0%} of the ceiling of {capacity.ceiling:.1%}"
    # Its settings work together, so a finding's fix can pass this ceiling.
    text += ", with the other settings as they are" * bool(analysis.cache.slots)
    return f"{text}{flag}." + " Pass --model to see GiB." * (not analysis.cache.block_bytes)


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
    cold = len(misses) - analysis.avoidable_leading_misses
    text = f"{len(misses):,} of {count(len(analysis.reports), 'prompt')}"
    return f"{text}: {cold:,} first seen, {len(misses) - cold:,} avoidable" if misses else text


def why(report: MissReport, analysis: Analysis) -> str:
    cause = report.cause(analysis.confirmed)
    if cause and cause.kind == "eviction" and report.evicted_by is not None:
        return f"evicted by #{report.evicted_by}"
    if cause and cause.kind == "slot_overwritten" and report.evicted_by is not None:
        return f"overwritten by #{report.evicted_by}"
    return cause.name if cause else "first seen" if report.leading_miss else ""
