"""The report as one page that fetches nothing and runs no script."""

import heapq
import math
from pathlib import Path

import jinja2
from msgspec import Struct

from inspector.analysis.finding import NOTABLE, effect_text
from inspector.analysis.overview import Overview, Part
from inspector.analysis.result import Analysis
from inspector.analysis.tally import MOST_WORST
from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Request
from inspector.report import overview_prose, prose, usage_prose
from inspector.report.disclosure import Disclosure
from inspector.report.verdict import verdict
from inspector.runtime.wording import dollars, visible

_PLOT = {"left": 48, "top": 12, "width": 800, "height": 200}


class _Point(Struct, frozen=True):
    x: float
    y: float
    size: int
    rate: float


class _Bar(Struct, frozen=True):
    x: float
    label: str
    part: Part
    # Its tokens, as a share of the busiest bucket's.
    volume: float


class _TimePlot(Struct, frozen=True):
    bars: list[_Bar]
    width: float
    # Each with its place on the axis.
    ticks: list[tuple[float, str]]
    onsets: list[tuple[float, int]]
    has_dots: bool


def _time_plot(overview: Overview, onsets: list[tuple[int, float]]) -> _TimePlot:
    parts, seconds, moment = overview.timeline, overview.bucket_seconds, overview_prose.moment
    starts, busiest = list(map(overview_prose.start_of, parts)), max(part.prompt_tokens for part in parts) or 1
    buckets = round((starts[-1] - starts[0]) / seconds) + 1

    def x_of(time: float) -> float:
        return round(_PLOT["left"] + (time - starts[0]) / seconds / buckets * _PLOT["width"], 1)

    ticks = (starts[0] + seconds * round(buckets * step / 3) for step in range(4))
    return _TimePlot(
        [
            _Bar(x_of(at), moment(at, seconds), part, part.prompt_tokens / busiest)
            for at, part in zip(starts, parts, strict=True)
        ],
        round(0.85 * _PLOT["width"] / buckets, 1),
        [(x_of(time), moment(time, seconds)) for time in ticks],
        [(x_of(time), number) for number, time in onsets],
        any(part.reported_rate is not None and abs(part.reported_rate - part.hit_rate) > NOTABLE for part in parts),
    )


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format, "visible": visible, "dollars": dollars}
    environment.globals |= {
        "overview_prose": overview_prose,
        "time_plot": _time_plot,
        "plot": _PLOT,
        "most_rows": MOST_WORST,
    }
    return environment.get_template(name)


def usage_page(analysis: UsageAnalysis, shown: Disclosure) -> str:
    def uncached(call: Request) -> int:
        return (call.reported_prompt_tokens or 0) - (call.reported_cached_tokens or 0)

    worst = {call.index for call in heapq.nlargest(MOST_WORST, analysis.calls, key=uncached)}
    drops = heapq.nlargest(MOST_WORST, analysis.drops, key=lambda drop: drop.lost_tokens)
    return _template("usage.html.jinja").render(
        analysis=analysis,
        shown=shown,
        words=usage_prose,
        onsets=[],
        skipped=analysis.log.skipped,
        method=[
            f"The rate is {usage_prose.DEFINITION}.",
            *overview_prose.cost_method(analysis.overview),
            *prose.inputs(analysis.log),
        ],
        drops=sorted(drops, key=lambda drop: drop.request.index),
        calls=[call for call in analysis.calls if call.index in worst],
        longest=max(call.reported_prompt_tokens or 0 for call in analysis.calls),
    )


def page(analysis: Analysis, shown: Disclosure) -> str:
    worst = analysis.tally.worst
    return _template("report.html.jinja").render(
        analysis=analysis,
        skipped=analysis.skipped,
        method=[f"The rate is {prose.HIT_RATE_DEFINITION}.", *prose.settings(analysis)],
        shown=shown,
        prose=prose,
        verdict=verdict,
        effect_text=effect_text,
        prompts=sorted(worst, key=lambda report: report.index),
        longest=max(report.prompt_tokens for report in worst),
        onsets=prose.onsets(analysis)[:3],
        points=_points(analysis.capacity.curve) if analysis.capacity.curve else [],
    )


def _points(curve: list[tuple[int, float]]) -> list[_Point]:
    """Sizes on a logarithmic axis."""
    least, span = curve[0][0], math.log(curve[-1][0] / curve[0][0]) or 1
    return [
        _Point(
            round(_PLOT["left"] + math.log(size / least) / span * _PLOT["width"], 1),
            round(_PLOT["top"] + (1 - rate) * _PLOT["height"], 1),
            size,
            rate,
        )
        for size, rate in curve
    ]
