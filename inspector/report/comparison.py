"""Two logs side by side, from their JSON reports. Figures are for a mean request, so the logs may differ in length."""

from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from engine.errors import UserError
from inspector.report.layout import Section, indented, note, print_sections, table, title
from inspector.runtime.wording import dollars, visible

Json = dict[str, Any]

# Each figure's name, how it is written, and whether more of it is good, bad or neither.
_FIGURES: dict[str, tuple[str, Callable[[float], str], int]] = {
    "requests": ("requests", "{:,}".format, 0),
    "hit_rate": ("hit rate", "{:.1%}".format, 1),
    "prompt_tokens_per_request": ("prompt tokens, each", "{:,.0f}".format, 0),
    "computed_tokens_per_request": ("computed tokens, each", "{:,.0f}".format, -1),
    "cost_per_request": ("input cost, each", dollars, -1),
    "prefill_ms_per_request": ("prefill time, each", "{:,.0f} ms".format, -1),
}


def compared(files: tuple[str, str], before: Json, after: Json) -> Json:
    for file, report in zip(files, (before, after), strict=True):
        if report["hit_rate"] is None:
            raise UserError(f"{file} has neither prompts nor counts of cached tokens, so it has no rate to compare.")
    # The server's counts are the truth, but only compare with the server's.
    is_reported = all(_is_reported(report) for report in (before, after))
    if not is_reported and before["basis"] != after["basis"]:
        raise UserError("One log has only the server's counts, and the other lacks them, so they do not compare.")
    sides = [{"file": file, **_side(report, is_reported)} for file, report in zip(files, (before, after), strict=True)]
    return {
        "schema": 1,
        "basis": "reported" if is_reported else "predicted",
        "before": sides[0],
        "after": sides[1],
        "change": {
            key: round(sides[1][key] - sides[0][key], 9)
            for key in _FIGURES
            if None not in (sides[0][key], sides[1][key])
        },
        "new_findings": list(_only_in(after, before)),
        "gone_findings": list(_only_in(before, after)),
    }


def _is_reported(report: Json) -> bool:
    told = report.get("reported") or {}
    return told.get("hit_rate") is not None and (report["basis"] == "usage" or told["requests"] == report["requests"])


def _side(report: Json, is_reported: bool) -> Json:
    counts, cost, prefill = report["reported"] if is_reported else report, report.get("cost"), report.get("prefill")
    requests = counts["requests"]
    return {
        "requests": report["requests"],
        "hit_rate": counts["hit_rate"],
        "prompt_tokens_per_request": round(counts["prompt_tokens"] / requests, 3),
        "computed_tokens_per_request": round((counts["prompt_tokens"] - counts["cached_tokens"]) / requests, 3),
        "cost_per_request": round(cost["per_1000_requests"] / 1000, 9)
        if cost and not cost["unpriced_models"]
        else None,
        "prefill_ms_per_request": round(1000 * prefill["seconds"] / requests, 3) if prefill else None,
        "cache": report["cache"],
        "estimated": report["estimated"] and not is_reported,
    }


def _only_in(report: Json, other: Json) -> Iterator[Json]:
    known = {(finding["kind"], finding["where"]) for finding in other["findings"]}
    return (finding for finding in report["findings"] if (finding["kind"], finding["where"]) not in known)


def print_comparison(console: Console, result: Json) -> None:
    print_sections(
        console,
        (
            _figures(result),
            _findings("New", result["new_findings"], "red"),
            _findings("Gone", result["gone_findings"], "green"),
        ),
    )


def _figures(result: Json) -> Section:
    before, after = result["before"], result["after"]
    source = (
        "as the server reported"
        if result["basis"] == "reported"
        else "an estimate"
        if before["estimated"] or after["estimated"]
        else "as predicted"
    )
    yield title(f"{visible(before['file'])} → {visible(after['file'])}", source)
    made = table()
    made.add_column()
    for name in ("before", "after", "change"):
        made.add_column(name, justify="right")
    for key, change in result["change"].items():
        name, written, sign = _FIGURES[key]
        text = (
            f"{100 * change:+.1f} points"
            if key == "hit_rate"
            else f"{change / before[key]:+.0%}"
            if before[key]
            else ""
        )
        made.add_row(
            name,
            written(before[key]),
            written(after[key]),
            Text(text, "green" if change * sign > 0 else "red" if change * sign else "dim"),
        )
    yield made
    if before["cache"] != after["cache"] and result["basis"] == "predicted":
        yield note(f"The two are replayed on different caches, {before['cache']} and {after['cache']}. Pass --cache.")


def _findings(name: str, findings: list[Json], style: str) -> Section:
    if findings:
        yield title(f"{name} findings")
    for finding in findings:
        yield indented(
            Text.assemble(
                (finding["title"], style), (f"  {finding['where']}", "cyan"), f"  {finding['lost_tokens']:,} tokens"
            )
        )
