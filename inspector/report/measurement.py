"""A log and its fixed copy on a real server, side by side."""

from statistics import mean, median

from inspector.analysis.result import Analysis
from inspector.analysis.sums import Sums
from inspector.prompts.prices import Counts
from inspector.report.parts import Section, Title, note, table
from inspector.report.schema import Json
from inspector.runtime.wording import milliseconds, visible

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
    sums, times = Sums(), [1000 * (report.request.ttft or 0) for report in run.history.reports]
    for report in run.history.reports:
        # vLLM leaves the count out where it is 0.
        sums.add(
            report.counts, Counts(report.request.reported_prompt_tokens or report.prompt_tokens, report.reported or 0)
        )
    has_counts = run.sums.reported > 0
    return {
        "requests": sums.requests,
        "prompt_tokens": sums.reported_prompt_tokens,
        "predicted_cached_tokens": sums.cached_tokens,
        "reported_cached_tokens": sums.reported_cached_tokens if has_counts else None,
        "predicted_hit_rate": round(sums.hit_rate, 6),
        "reported_hit_rate": round(sums.reported_rate, 6) if has_counts else None,
        "equal_requests": sums.requests - sums.differing if has_counts else None,
        "median_ttft_ms": round(median(times), 3),
        "mean_ttft_ms": round(mean(times), 3),
        "estimated": run.estimated,
    }


def measurement_sections(result: Json) -> list[Section]:
    return [_figures(result), _remarks(result)]


def _sides(result: Json) -> dict[str, Json]:
    return {name: result[name] for name in ("before", "after") if result[name]}


def _figures(result: Json) -> Section:
    sides = _sides(result)
    yield Title(
        f"Measured on {visible(result['upstream'])}", f"{result['before']['requests']:,} requests, one at a time"
    )
    made = table()
    made.add_column()
    for name in sides:
        made.add_column(name, justify="right")
    for key, (name, written) in _ROWS.items():
        made.add_row(name, *("unknown" if run[key] is None else written(run[key]) for run in sides.values()))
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
    if all(run["reported_cached_tokens"] is None for run in sides):
        yield note(_NO_COUNTS)
    elif any(
        run["requests"] - run["equal_requests"] > int(is_prefixed) for run in sides if run["equal_requests"] is not None
    ):
        yield note("Some requests differ from the prediction: other traffic, routing, or another model or setting.")
