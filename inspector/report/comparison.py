"""Two logs side by side, from their summaries. Figures are for a mean request, so the logs may differ in length."""

from collections.abc import Callable

from msgspec import to_builtins
from rich.text import Text

from engine.errors import UserError
from inspector.report.parts import Section, Title, indented, note, share_bar, table
from inspector.report.schema import Json, Summary
from inspector.runtime.wording import count, dollars, visible

# Each figure's name, how it is written, and whether more of it is good, bad or neither.
_FIGURES: dict[str, tuple[str, Callable[[float], str], int]] = {
    "requests": ("requests", "{:,}".format, 0),
    "hit_rate": ("hit rate", "{:.1%}".format, 1),
    "prompt_tokens_per_request": ("prompt tokens, each", "{:,.0f}".format, 0),
    "computed_tokens_per_request": ("computed tokens, each", "{:,.0f}".format, -1),
    "cost_per_request": ("input cost, each", dollars, -1),
    "prefill_ms_per_request": ("prefill time, each", "{:,.0f} ms".format, -1),
}


def compared(files: tuple[str, str], before: Summary, after: Summary) -> Json:
    for file, report in zip(files, (before, after), strict=True):
        if report.hit_rate is None:
            raise UserError(f"{file} has neither prompts nor counts of cached tokens, so it has no rate to compare.")
    # The server's counts are the truth, but only compare with the server's.
    is_reported = _is_reported(before) and _is_reported(after)
    if not is_reported and before.basis != after.basis:
        raise UserError("One log has only the server's counts, and the other lacks them, so they do not compare.")
    old, new = _side(files[0], before, is_reported), _side(files[1], after, is_reported)
    gone = before.findings_not_in(after)
    unchecked = [finding for finding in gone if finding.from_server_counts and not is_reported]
    return {
        "schema": 1,
        "basis": "reported" if is_reported else "predicted",
        "before": old,
        "after": new,
        "change": {key: round(new[key] - old[key], 9) for key in _FIGURES if None not in (old[key], new[key])},
        "promised": _promised(before, is_reported),
        "new_findings": to_builtins(after.findings_not_in(before)),
        "gone_findings": to_builtins([one for one in gone if one not in unchecked]),
        "unchecked_findings": to_builtins(unchecked),
        "remaining_findings": to_builtins([one for one in after.findings if one not in after.findings_not_in(before)]),
    }


def _promised(report: Summary, is_reported: bool) -> Json | None:
    """The figures that the first log's plan gave in its replay."""
    if report.saved_tokens_after_all_fixes is None:
        return None
    now, cost = _side("", report, is_reported), report.cost
    computed = now["computed_tokens_per_request"] - report.saved_tokens_after_all_fixes / report.requests
    promised = {"hit_rate": report.hit_rate_after_plan, "computed_tokens_per_request": round(max(computed, 0), 3)}
    if cost and cost.saved_by_all_fixes is not None:
        promised["cost_per_request"] = round(max(cost.total - cost.saved_by_all_fixes, 0) / cost.requests, 9)
    return promised


def _is_reported(report: Summary) -> bool:
    if not report.reported or report.reported.hit_rate is None:
        return False
    return report.basis == "usage" or report.reported.requests == report.requests


def _side(file: str, report: Summary, is_reported: bool) -> Json:
    counts, cost, prefill = report.reported if is_reported and report.reported else report, report.cost, report.prefill
    return {
        "file": file,
        "requests": report.requests,
        "hit_rate": counts.hit_rate,
        "prompt_tokens_per_request": round(counts.prompt_tokens / counts.requests, 3),
        "computed_tokens_per_request": round((counts.prompt_tokens - (counts.cached_tokens or 0)) / counts.requests, 3),
        "cost_per_request": round(cost.per_1000_requests / 1000, 9) if cost and not cost.unpriced_models else None,
        "prefill_ms_per_request": round(1000 * prefill.seconds / counts.requests, 3) if prefill else None,
        "reported_hit_rate": report.reported.hit_rate if report.reported else None,
        "cache": report.cache,
        "estimated": report.estimated and not is_reported,
    }


def comparison_sections(result: Json) -> list[Section]:
    new, gone = _findings("New", result["new_findings"], "red"), _findings("Gone", result["gone_findings"], "green")
    unchecked = _findings(
        "Unchecked", result["unchecked_findings"], "yellow", "only the server's counts can show these"
    )
    return [_figures(result), new, gone, _findings("Remaining", result["remaining_findings"], "yellow"), unchecked]


def proof(result: Json) -> Section:
    """For the top of a page: what a request cost before and after, beside what the plan promised."""
    key = "cost_per_request" if "cost_per_request" in result["change"] else "computed_tokens_per_request"
    factor, what = (
        (1000, "The input of 1,000 requests") if key == "cost_per_request" else (1, "Tokens computed for each")
    )
    sides = {"before": result["before"], "promised by its plan": result["promised"] or {}, "after": result["after"]}
    amounts = {name: factor * side[key] for name, side in sides.items() if key in side}
    written, old, new = _FIGURES[key][1], amounts["before"], amounts["after"]
    yield Text.assemble((f"{what}, before and after", "dim"), (f"{written(old)} → {written(new)}", "bold"))
    if old:
        change = f"{abs(new / old - 1):.0%} {'less' if new <= old else 'more'}"
        gone, added = count(len(result["gone_findings"]), "finding is", "findings are"), len(result["new_findings"])
        yield Text(f"That is {change}. {gone} gone, and {added or 'none'} new.", "green" if new <= old else "red")
    if unchecked := len(result["unchecked_findings"]):
        fixed = count(unchecked, "more finding is", "more findings are")
        yield Text(f"The second log lacks the server's counts, so these figures assume that {fixed} fixed.", "yellow")
    made = table(header=False)
    for (name, amount), style in zip(amounts.items(), ("yellow", "dim", "cyan")[:: 4 - len(amounts)], strict=True):
        made.add_row(name, written(amount), share_bar(amount / (max(amounts.values()) or 1), style))
    yield made


def _figures(result: Json) -> Section:
    before, after = result["before"], result["after"]
    source = "an estimate" if before["estimated"] or after["estimated"] else "as predicted"
    if result["basis"] == "reported":
        source = "as the server reported"
    yield Title(f"{visible(before['file'])} → {visible(after['file'])}", source)
    made = table()
    made.add_column()
    for name in ("before", "after", "change"):
        made.add_column(name, justify="right")
    for key, change in result["change"].items():
        name, written, sign = _FIGURES[key]
        relative = f"{change / before[key]:+.0%}" if before[key] else ""
        style = "green" if change * sign > 0 else "red" if change * sign else "dim"
        text = Text(f"{100 * change:+.1f} points" if key == "hit_rate" else relative, style)
        made.add_row(name, written(before[key]), written(after[key]), text)
    yield made
    for side in (before, after) if result["basis"] == "predicted" else ():
        if side["reported_hit_rate"] is not None:
            yield note(f"For {visible(side['file'])}, the server reported {side['reported_hit_rate']:.1%}.")
    if before["cache"] != after["cache"] and result["basis"] == "predicted":
        yield note(f"The two are replayed on different caches, {before['cache']} and {after['cache']}. Pass --cache.")


def _findings(name: str, findings: list[Json], style: str, aside: str = "") -> Section:
    if findings:
        yield Title(f"{name} findings", aside)
    for finding in findings:
        cost = f", {dollars(finding['lost_cost'])}" if finding["lost_cost"] else ""
        lost = f"  {finding['lost_tokens']:,} tokens{cost}"
        yield indented(Text.assemble((finding["title"], style), (f"  {finding['where']}", "cyan"), lost))
