"""Checks for CI, on the JSON report."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import UserError
from inspector.runtime.wording import dollars

_SETTINGS = (
    "model",
    "cache",
    "block_size",
    "num_blocks",
    "replicas",
    "kv_groups",
    "step_ms",
    "slots",
    "cache_ram",
)
_LARGEST = 3


class _Finding(msgspec.Struct):
    kind: str
    where: str = ""
    lost_tokens: int = 0


class _Reported(msgspec.Struct):
    requests: int = 0
    # Reports of the first release have no rate.
    hit_rate: float | None = None
    # None where nothing was predicted.
    agrees: bool | None = True


class _Cost(msgspec.Struct):
    per_1000_requests: float
    unpriced_models: list[str]


class Outcome(msgspec.Struct, frozen=True):
    passed: bool
    # What was compared; and for a failure, what lies behind it.
    lines: list[str]


class Report(msgspec.Struct):
    """What the gates read of a report."""

    hit_rate: float
    requests: int = 0
    prompt_tokens: int = 0
    reported: _Reported | None = None
    cost: _Cost | None = None
    uncached_tokens: dict[str, int] = {}
    findings: list[_Finding] = []
    basis: str = "replay"
    model: Any = msgspec.UNSET
    cache: Any = msgspec.UNSET
    block_size: Any = msgspec.UNSET
    num_blocks: Any = msgspec.UNSET
    replicas: Any = msgspec.UNSET
    kv_groups: Any = msgspec.UNSET
    step_ms: Any = msgspec.UNSET
    slots: Any = msgspec.UNSET
    cache_ram: Any = msgspec.UNSET

    def share(self, tokens: int) -> float:
        return tokens / max(self.prompt_tokens, 1)

    @property
    def tokens_each(self) -> float:
        return self.prompt_tokens / max(self.requests, 1)

    @property
    def uncached_each(self) -> float:
        return (1 - self.hit_rate) * self.tokens_each


def load_baseline(file: str) -> Report:
    way_out = "Make one with `analyze FILE --json > REPORT.json`."
    try:
        # From bytes, as PowerShell's `>` writes UTF-16.
        report = msgspec.convert(json.loads(Path(file).read_bytes()), Report)
    except OSError as error:
        raise UserError(f"Cannot read the baseline {file}: {error.strerror}. {way_out}") from error
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UserError(f"The baseline {file} is not a report: {error}. {way_out}") from error
    if not 0 <= report.hit_rate <= 1:
        raise UserError(f"The baseline {file} has a hit_rate outside 0 to 1. {way_out}")
    return report


def other_settings(now: Report, baseline: Report) -> Iterator[str]:
    if now.basis != baseline.basis:
        raise UserError(
            "One of the two rates is predicted and the other reported, so they do not compare. Make a new baseline."
        )
    for name in _SETTINGS:
        was, new = getattr(baseline, name), getattr(now, name)
        if msgspec.UNSET not in (was, new) and was != new:
            yield f"The baseline was made with {name} {was}, and this run has {new}."


def disagreement(now: Report, option: str) -> Iterator[str]:
    if now.reported and now.reported.agrees is False:
        yield (
            f"{option} checks the predicted rate, {now.hit_rate:.2%}, and the server reported "
            f"{now.reported.hit_rate:.2%}. --fail-under-reported checks that one."
        )


def at_least(now: Report, least: float) -> Outcome:
    if now.hit_rate >= least:
        return Outcome(True, [f"The hit rate, {now.hit_rate:.2%}, reaches {least:.2%}."])
    costs = (f"  {f.kind} at {f.where} costs {now.share(f.lost_tokens):.1%} of the tokens." for f in now.findings)
    return Outcome(False, [f"The hit rate, {now.hit_rate:.2%}, is under {least:.2%}.", *islice(costs, _LARGEST)])


def reported_at_least(now: Report, least: float) -> Outcome:
    if now.reported is None or now.reported.hit_rate is None:
        raise UserError(
            "--fail-under-reported needs the server's counts of cached tokens, and this log has none. "
            "Log each response's usage, or use --fail-under."
        )
    rate, counted = now.reported.hit_rate, now.reported.requests
    among = f" in {counted:,} of {now.requests:,} requests" if counted < now.requests else ""
    verb = "reaches" if rate >= least else "is under"
    return Outcome(rate >= least, [f"The rate that the server reported{among}, {rate:.2%}, {verb} {least:.2%}."])


def costs_at_most(now: Report, most: float) -> Outcome:
    if now.cost is None or now.cost.unpriced_models:
        lacking = f"{now.cost.unpriced_models[0][:80]} has" if now.cost else "this log's models have"
        raise UserError(f"--fail-over-cost needs a price for every request, and {lacking} none. Pass --prices.")
    cost = now.cost.per_1000_requests
    verb = "is within" if cost <= most else "is over"
    return Outcome(cost <= most, [f"The input of 1,000 requests costs {dollars(cost)}, which {verb} {dollars(most)}."])


def rate_holds(now: Report, baseline: Report, tolerance: float) -> Outcome:
    was = baseline.hit_rate
    if round(was - now.hit_rate, 6) <= tolerance:
        return Outcome(True, [f"The hit rate is {now.hit_rate:.2%}, and the baseline's was {was:.2%}."])
    fell = f"The hit rate fell from {was:.2%} to {now.hit_rate:.2%}; the tolerance is {tolerance:.2%}."
    return Outcome(False, [fell, *_what_changed(now, baseline)])


def uncached_holds(now: Report, baseline: Report, growth: float, tolerance: float) -> Iterator[Outcome]:
    """Longer prompts can keep the rate and cost more. Nothing for a baseline that has only a rate."""
    if not (baseline.requests and baseline.prompt_tokens):
        return
    was, new = baseline.uncached_each, now.uncached_each
    # A rate that falls within its own tolerance must not fail here instead.
    most = was * (1 + growth) + tolerance * baseline.tokens_each
    figures = f"A request has {new:,.0f} uncached tokens, and had {was:,.0f} in the baseline"
    if new <= most:
        yield Outcome(True, [f"{figures}."])
    else:
        yield Outcome(False, [f"{figures}; up to {most:,.0f} would pass. --uncached-tolerance allows more."])


def _what_changed(now: Report, baseline: Report) -> Iterator[str]:
    for line, tokens in now.uncached_tokens.items():
        was, new = baseline.share(baseline.uncached_tokens.get(line, 0)), now.share(tokens)
        if baseline.uncached_tokens and new - was >= 0.005:
            yield f"  {line} rose from {was:.1%} to {new:.1%} of the tokens."
    known = {(finding.kind, finding.where) for finding in baseline.findings}
    for finding in now.findings:
        if (finding.kind, finding.where) not in known:
            yield f"  New: {finding.kind} at {finding.where}, {now.share(finding.lost_tokens):.1%} of the tokens."
