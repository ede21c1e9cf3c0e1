"""Checks for CI, on the JSON report."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import UserError

_SETTINGS = ("model", "cache", "block_size", "num_blocks", "replicas")
_LARGEST = 3


class _Finding(msgspec.Struct):
    kind: str
    where: str = ""
    lost_tokens: int = 0


class Report(msgspec.Struct):
    """What the gates read of a report."""

    hit_rate: float
    prompt_tokens: int = 0
    uncached_tokens: dict[str, int] = {}
    findings: list[_Finding] = []
    model: Any = msgspec.UNSET
    cache: Any = msgspec.UNSET
    block_size: Any = msgspec.UNSET
    num_blocks: Any = msgspec.UNSET
    replicas: Any = msgspec.UNSET

    def share(self, tokens: int) -> float:
        return tokens / max(self.prompt_tokens, 1)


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
    for name in _SETTINGS:
        was, new = getattr(baseline, name), getattr(now, name)
        if was is not msgspec.UNSET and was != new:
            yield f"The baseline was made with {name} {was}, and this run has {new}."


def under(now: Report, least: float) -> Iterator[str]:
    if now.hit_rate < least:
        yield f"The hit rate, {now.hit_rate:.2%}, is under {least:.2%}."
        for finding in now.findings[:_LARGEST]:
            yield f"  {finding.kind} at {finding.where} costs {now.share(finding.lost_tokens):.1%} of the tokens."


def regressions(now: Report, baseline: Report, tolerance: float) -> Iterator[str]:
    if round(baseline.hit_rate - now.hit_rate, 6) <= tolerance:
        return
    yield f"The hit rate fell from {baseline.hit_rate:.2%} to {now.hit_rate:.2%}; the tolerance is {tolerance:.2%}."
    for line, tokens in now.uncached_tokens.items():
        was, new = baseline.share(baseline.uncached_tokens.get(line, 0)), now.share(tokens)
        if baseline.uncached_tokens and new - was >= 0.005:
            yield f"  {line} rose from {was:.1%} to {new:.1%} of the tokens."
    known = {(finding.kind, finding.where) for finding in baseline.findings}
    for finding in now.findings:
        if (finding.kind, finding.where) not in known:
            yield f"  New: {finding.kind} at {finding.where}, {now.share(finding.lost_tokens):.1%} of the tokens."
