"""A log and its fixed copy on a real server, side by side."""

from statistics import mean, median
from typing import Any

from rich.console import Console

from inspector.analysis.result import Analysis
from inspector.report.layout import Section, note, print_sections, table, title
from inspector.runtime.wording import milliseconds, visible

Json = dict[str, Any]

_ROWS = {
    "prompt_tokens": ("prompt tokens", "{:,}".format),
    "predicted_cached_tokens": ("cached tokens, predicted", "{:,}".format),
    "reported_cached_tokens": ("cached tokens, reported", "{:,}".format),
    "predicted_hit_rate": ("hit rate, predicted", "{:.1%}".format),
    "reported_hit_rate": ("hit rate, reported", "{:.1%}".format),
    "equal_requests": ("requests as predicted", "{:,}".format),
    "median_ttft_ms": ("first token, median", milliseconds),
    "mean_ttft_ms": ("first token, mean", milliseconds),
}
_NO_COUNTS = (
    "The server reported no cached tokens. Start vLLM with --enable-prompt-tokens-details, or SGLang with "
    "--enable-cache-report."
)


def side(run: Analysis) -> Json:
    """`run` is the analysis of what was sent and answered."""
    reports = list(run.reports.values())
    requests = [report.prompt.request for report in reports]
    times = [1000 * (request.ttft or 0) for request in requests]
    # vLLM leaves the count out where it is 0.
    is_told = any(request.reported_cached_tokens is not None for request in requests)
    told = [request.reported_cached_tokens or 0 for request in requests]
    tokens = sum(
        request.reported_prompt_tokens or own.prompt_tokens for request, own in zip(requests, reports, strict=True)
    )
    equal = sum(own.cached_tokens == theirs for own, theirs in zip(reports, told, strict=True))
    return {
        "requests": len(reports),
        "prompt_tokens": tokens,
        "predicted_cached_tokens": run.cached_tokens,
        "reported_cached_tokens": sum(told) if is_told else None,
        "predicted_hit_rate": round(run.cached_tokens / run.prompt_tokens, 6),
        "reported_hit_rate": round(sum(told) / tokens, 6) if is_told else None,
        "equal_requests": equal if is_told else None,
        "median_ttft_ms": round(median(times), 3),
        "mean_ttft_ms": round(mean(times), 3),
    }


def print_measurement(console: Console, result: Json) -> None:
    print_sections(console, (_figures(result), _remarks(result)))


def _sides(result: Json) -> dict[str, Json]:
    return {name: result[name] for name in ("before", "after") if result[name]}


def _figures(result: Json) -> Section:
    sides = _sides(result)
    yield title(
        f"Measured on {visible(result['upstream'])}", f"{result['before']['requests']:,} requests, one at a time"
    )
    made = table()
    made.add_column()
    for name in sides:
        made.add_column(name, justify="right")
    for key, (name, written) in _ROWS.items():
        made.add_row(name, *("unknown" if own[key] is None else written(own[key]) for own in sides.values()))
    yield made


def _remarks(result: Json) -> Section:
    sides = _sides(result).values()
    for fixed in result["fixes"]:
        yield note(f"Fixed: {visible(fixed)}.")
    if not result["after"]:
        yield note(
            "We found no fix in the prompts, so they were sent once. `analyze` also tries the server's settings."
        )
    if is_prefixed := result["cold_by"] == "prefix":
        yield note("Each run has a fresh line in front. Its first request may still hit the template's own opening.")
    if all(own["reported_cached_tokens"] is None for own in sides):
        yield note(_NO_COUNTS)
    elif any(
        own["requests"] - own["equal_requests"] > is_prefixed for own in sides if own["equal_requests"] is not None
    ):
        yield note("Some requests differ from the prediction: other traffic, routing, or another model or setting.")
