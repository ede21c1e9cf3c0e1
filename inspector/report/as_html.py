"""The report as one page that fetches nothing and runs no script."""

import heapq
import math
from pathlib import Path

import jinja2
from msgspec import Struct

from inspector.analysis.finding import effect_text
from inspector.analysis.result import Analysis
from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Request
from inspector.report import prose, usage_prose
from inspector.report.disclosure import Disclosure
from inspector.report.verdict import verdict
from inspector.wording import visible

# A longer log lists those with the most uncached tokens.
_MOST_PROMPTS = 2000
_PLOT = {"left": 48, "top": 12, "width": 800, "height": 200}


class _Point(Struct, frozen=True):
    x: float
    y: float
    size: int
    rate: float


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent": "{:.1%}".format, "visible": visible}
    return environment.get_template(name)


def usage_page(analysis: UsageAnalysis, shown: Disclosure) -> str:
    def uncached(call: Request) -> int:
        return (call.reported_prompt_tokens or 0) - (call.reported_cached_tokens or 0)

    worst = {call.index for call in heapq.nlargest(_MOST_PROMPTS, analysis.calls, key=uncached)}
    drops = heapq.nlargest(_MOST_PROMPTS, analysis.drops, key=lambda drop: drop.lost_tokens)
    return _template("usage.html.jinja").render(
        analysis=analysis,
        shown=shown,
        words=usage_prose,
        skipped=analysis.log.skipped,
        method=[f"The rate is {usage_prose.DEFINITION}.", *prose.inputs(analysis.log)],
        drops=sorted(drops, key=lambda drop: drop.request.index),
        calls=[call for call in analysis.calls if call.index in worst],
        longest=max(call.reported_prompt_tokens or 0 for call in analysis.calls),
    )


def page(analysis: Analysis, shown: Disclosure) -> str:
    worst = heapq.nlargest(_MOST_PROMPTS, analysis.reports.values(), key=lambda o: o.prompt_tokens - o.cached_tokens)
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
        plot=_PLOT,
        points=_points(analysis.capacity.curve),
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
