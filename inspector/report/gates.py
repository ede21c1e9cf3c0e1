"""Checks for CI, on a report's summary."""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec

from engine.defaults import DEFAULT_MODEL
from engine.errors import UserError
from engine.events import SlotRules
from inspector.diagnosis.cause import Kind
from inspector.report.schema import Finding, Json, Summary
from inspector.runtime.wording import count, dollars

_SETTINGS = (
    *("model", "tokenizer", "cache", "cache_was_given", "block_size", "num_blocks", "replicas", "router"),
    *("kv_groups", "max_num_seqs", "max_num_batched_tokens", "step_ms"),
    *("offload_blocks", "offload_chunk", "offload_disk", "offload_backend"),
    *("slots", "kv_unified", "cache_ram", "slot_prompt_similarity", "cache_reuse"),
)
# What an earlier release reported where no option described a server.
_NO_OPTIONS = {"model": DEFAULT_MODEL, "num_blocks": None, "replicas": 1, "step_ms": None}
_FIGURES = ("basis", "requests", "prompt_tokens", "hit_rate", "uncached_tokens", "findings")
_LARGEST = 3
# A typo is more like its kind than this, and `location` is less like `isolation`.
_NEARLY = 0.75
_TOLERANCE = 0.01
# Two samples of one application's traffic differ in the length of their new text, so this is wider than the rate's.
_UNCACHED_TOLERANCE = 0.25


class GateResult(NamedTuple):
    passed: bool
    # What was compared; and for a failure, its reasons.
    lines: list[str]


class Baseline(NamedTuple):
    summary: Summary
    # Only those that it states.
    settings: Json


def upgraded_baseline(stored: Json) -> Baseline:
    """An earlier release's report lacks some keys, and a baseline that was typed may have only a rate."""
    known = {name: stored[name] for name in (*_FIGURES, *_SETTINGS) if name in stored}
    known.setdefault("cache_was_given", any(stored.get(key, value) != value for key, value in _NO_OPTIONS.items()))
    if "slots" in stored:
        known.setdefault("kv_unified", stored["slots"] == SlotRules().count)
    if isinstance(reported := stored.get("reported"), dict):
        of_all = reported.get("hit_rate") if reported.get("requests") == stored.get("requests") else None
        # A gate reads only this rate of the server's.
        rate = reported.get("headline_hit_rate", of_all)
        known["reported"] = {"requests": 0, "prompt_tokens": 0, "headline_hit_rate": rate}
    summary = msgspec.convert(known, Summary)
    settings = {name: getattr(summary, name) for name in _SETTINGS if name in known}
    return Baseline(summary, settings)


def load_baseline(file: str) -> Baseline:
    way_out = "Make one with `analyze FILE --json > REPORT.json`."
    try:
        # From bytes, as PowerShell's `>` writes UTF-16.
        baseline = upgraded_baseline(msgspec.convert(json.loads(Path(file).read_bytes()), Json))
    except OSError as error:
        raise UserError(f"Cannot read the baseline {file}: {error.strerror}. {way_out}") from error
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UserError(f"The baseline {file} is not a report: {error}. {way_out}") from error
    if baseline.summary.hit_rate is None:
        raise UserError(f"The baseline {file} is not a report: it has no hit_rate. {way_out}")
    if not 0 <= baseline.summary.hit_rate <= 1:
        raise UserError(f"The baseline {file} has a hit_rate outside 0 to 1. {way_out}")
    return baseline


class Gates(NamedTuple):
    fail_under: float | None = None
    fail_under_reported: float | None = None
    fail_over_cost: float | None = None
    baseline: Baseline | None = None
    tolerance: float | None = None
    uncached_tolerance: float | None = None
    fail_on_findings: bool = False
    allow: tuple[str, ...] = ()

    def warnings(self, now: Summary) -> Iterator[str]:
        for name, was in self.baseline.settings.items() if self.baseline else ():
            if name != "cache_was_given" and (new := getattr(now, name)) not in (was, msgspec.UNSET):
                yield f"The baseline was made with {name} {was}, and this run has {new}."

    def results(self, now: Summary) -> Iterator[GateResult]:
        if now.hit_rate is None:
            raise UserError("A gate needs a hit rate, and this log has neither prompts nor counts of cached tokens.")
        if self.fail_on_findings:
            yield no_findings(now, self.allow, "Pass --allow {!r}")
        if self.fail_under is not None:
            yield _at_least(now, now.hit_rate, self.fail_under)
            if (reported := _reported_rate(now)) is not None:
                yield _at_least(now, reported, self.fail_under, "rate that the server reported")
        if self.fail_under_reported is not None:
            yield _reported_at_least(now, self.fail_under_reported)
        if self.fail_over_cost is not None:
            yield _costs_at_most(now, self.fail_over_cost)
        if self.baseline:
            tolerance = _TOLERANCE if self.tolerance is None else self.tolerance
            growth = _UNCACHED_TOLERANCE if self.uncached_tolerance is None else self.uncached_tolerance
            yield from _against_baseline(now, self.baseline.summary, tolerance, growth)


def no_findings(now: Summary, allow: Sequence[str], how_to_allow: str) -> GateResult:
    """A failure explains itself, as it may be all that its reader sees of the report."""
    every = [(finding, cache) for cache in now.caches() for finding in cache.findings]
    failing = [(one, cache) for one, cache in every if not (one.is_advisory or any(_is_allowed(one, n) for n in allow))]
    calls = count(now.requests, "request")
    if not failing:
        if errors := [cache.other_cache_error for cache in now.caches() if cache.other_cache_error]:
            return GateResult(False, [f"The calls to another cache could not be checked for findings. {errors[0]}"])
        others = f", beside {len(every):,} allowed or harmless" if every else ""
        return GateResult(True, [f"There is no finding in {calls}{others}."])
    lines = [f"The prefix cache has {count(len(failing), 'finding')} in {calls}, numbered from #0."]
    for finding, cache in failing:
        lines += ["", *_explained(finding, cache)]
        lines.append(f"  Meant? {how_to_allow.format('compaction' if finding.is_compaction else finding.kind)}.")
    return GateResult(False, lines)


def check_allowed(allow: Sequence[str]) -> None:
    """Any field of a request can be a place, so only what is nearly a kind is known to be a mistake."""
    kinds = (*get_args(Kind), "compaction")
    for name in allow:
        if name.replace(" ", "_") not in kinds and (close := get_close_matches(name.lower(), kinds, 1, _NEARLY)):
            raise UserError(f"Cannot allow {name!r}, which is no kind of finding. Did you mean {close[0]!r}?")


def _is_allowed(finding: Finding, name: str) -> bool:
    """By its kind, or by a place, which covers all that is inside it."""
    groups = {"compaction": finding.is_compaction, "system": finding.in_system_prompt}
    if name.replace(" ", "_") == finding.kind or groups.get(name):
        return True
    place = re.escape(name).replace(r"\*", ".*")
    # An edit that only adds text is where a fix moves it to, and not where the fault is.
    paths = (edit.path for edit in finding.edits[:1] if edit.before is not None)
    return any(re.fullmatch(rf"(toolConfig\.)?{place}([.\[].*)?", path) for path in (finding.where, *paths))


def _explained(finding: Finding, now: Summary) -> Iterator[str]:
    yield f"{finding.title} ({finding.kind}, at {finding.where})"
    for index, text in zip(finding.evidence_from, finding.evidence, strict=False):
        yield f"  #{index}  {text}"
    if finding.detail:
        yield f"  {finding.detail}"
    costs = (
        [f"{finding.lost_tokens:,} tokens ({_share(now, finding.lost_tokens):.0%} of all)"]
        if finding.lost_tokens
        else []
    )
    if finding.lost_cost and now.cost and now.cost.total:
        costs.append(f"{dollars(finding.lost_cost)} ({finding.lost_cost / now.cost.total:.0%} of the bill)")
    which = ", ".join(f"#{index}" for index in finding.examples) + (", …" if finding.requests > 3 else "")
    yield f"  It costs {' and '.join(costs) or 'needless writes'}, in {which}."
    yield f"  Fix: {finding.advice}"
    for edit in finding.edits:
        yield f"    #{finding.edits_in} {edit.path}: {edit.before or '(absent)'} → {edit.after or '(absent)'}"


def _reported_rate(report: Summary) -> float | None:
    """The server's, where the report has it beside a prediction."""
    return report.reported.headline_hit_rate if report.reported else None


def _share(report: Summary, tokens: int) -> float:
    return tokens / max(report.prompt_tokens, 1)


def _at_least(now: Summary, rate: float, least: float, name: str = "hit rate") -> GateResult:
    if rate >= least:
        return GateResult(True, [f"The {name}, {rate:.2%}, reaches {least:.2%}."])
    costs = [f"  {f.kind} at {f.where} costs {_share(now, f.lost_tokens):.1%} of the tokens." for f in now.findings]
    return GateResult(False, [f"The {name}, {rate:.2%}, is under {least:.2%}.", *costs[:_LARGEST]])


def _reported_at_least(now: Summary, least: float) -> GateResult:
    if not now.reported or now.reported.hit_rate is None:
        raise UserError(
            "--fail-under-reported needs the server's counts of cached tokens, and this log has none. "
            "Log each response's usage, or use --fail-under."
        )
    rate, counted = now.reported.hit_rate, now.reported.requests
    among = f" in {counted:,} of {now.requests:,} requests" if counted < now.requests else ""
    verb = "reaches" if rate >= least else "is under"
    return GateResult(rate >= least, [f"The rate that the server reported{among}, {rate:.2%}, {verb} {least:.2%}."])


def _costs_at_most(now: Summary, most: float) -> GateResult:
    if not now.cost or now.cost.unpriced_models:
        lacking = f"{now.cost.unpriced_models[0][:80]} has" if now.cost else "this log's models have"
        raise UserError(f"--fail-over-cost needs a price for every request, and {lacking} none. Pass --prices.")
    cost = now.cost.per_1000_requests
    verb = "is within" if cost <= most else "is over"
    return GateResult(
        cost <= most, [f"The input of 1,000 requests costs {dollars(cost)}, which {verb} {dollars(most)}."]
    )


def _against_baseline(now: Summary, baseline: Summary, tolerance: float, growth: float) -> Iterator[GateResult]:
    if now.basis != baseline.basis:
        raise UserError(
            "One of the two rates is predicted and the other reported, so they do not compare. Make a new baseline."
        )
    old_rate, new_rate = baseline.hit_rate or 0, now.hit_rate or 0
    if round(old_rate - new_rate, 6) <= tolerance:
        yield GateResult(True, [f"The hit rate is {new_rate:.2%}, and the baseline's was {old_rate:.2%}."])
    else:
        fell = f"The hit rate fell from {old_rate:.2%} to {new_rate:.2%}; the tolerance is {tolerance:.2%}."
        yield GateResult(False, [fell, *_what_changed(now, baseline)])
    if (reported := _reported_rate(now)) is not None:
        was = old_rate if (stored := _reported_rate(baseline)) is None else stored
        line = f"The rate that the server reported is {reported:.2%}, and the baseline's was {was:.2%}."
        yield GateResult(round(was - reported, 6) <= tolerance, [line])
    # Longer prompts can keep the rate and cost more.
    if baseline.requests and baseline.prompt_tokens:
        tokens_each = baseline.prompt_tokens / baseline.requests
        was, new = (1 - old_rate) * tokens_each, (1 - new_rate) * now.prompt_tokens / now.requests
        # A rate that falls within its own tolerance must not fail here instead.
        most = was * (1 + growth) + tolerance * tokens_each
        end = "" if new <= most else f"; up to {most:,.0f} would pass. --uncached-tolerance allows more"
        yield GateResult(
            new <= most, [f"A request has {new:,.0f} uncached tokens, and had {was:,.0f} in the baseline{end}."]
        )


def _what_changed(now: Summary, baseline: Summary) -> Iterator[str]:
    for line, tokens in now.uncached_tokens.items():
        was, new = _share(baseline, baseline.uncached_tokens.get(line, 0)), _share(now, tokens)
        if baseline.uncached_tokens and new - was >= 0.005:
            yield f"  {line} rose from {was:.1%} to {new:.1%} of the tokens."
    for finding in now.findings_not_in(baseline):
        yield f"  New: {finding.kind} at {finding.where}, {_share(now, finding.lost_tokens):.1%} of the tokens."
