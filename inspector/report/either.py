"""Each form of a report, whether it comes from a replay or from usage alone."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from inspector.analysis.result import Analysis
from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Skipped
from inspector.prompts.encoder import Encoder
from inspector.report import as_json, usage_json
from inspector.report.disclosure import Disclosure

if TYPE_CHECKING:
    from rich.console import Console

AnyAnalysis = Analysis | UsageAnalysis


def disclosure(analysis: AnyAnalysis, encoder: Encoder, redact: bool) -> Disclosure:
    hosted = analysis.hosted if isinstance(analysis, Analysis) else None
    return Disclosure(hosted.encoder if hosted else encoder, redact)


def summary(analysis: AnyAnalysis, shown: Disclosure) -> dict[str, Any]:
    return as_json.summary(analysis, shown) if isinstance(analysis, Analysis) else usage_json.summary(analysis, shown)


def per_request(analysis: AnyAnalysis, shown: Disclosure) -> Iterator[dict[str, Any]]:
    lines = as_json.all_requests(analysis) if isinstance(analysis, Analysis) else usage_json.per_request(analysis)
    return map(shown.with_session, lines)


def skipped(analysis: AnyAnalysis) -> list[Skipped]:
    return analysis.skipped if isinstance(analysis, Analysis) else analysis.log.skipped


def page(analysis: AnyAnalysis, shown: Disclosure) -> str:
    # Imported late, here and below, as the JSON report needs neither Jinja nor Rich.
    from inspector.report import as_html

    return as_html.page(analysis, shown) if isinstance(analysis, Analysis) else as_html.usage_page(analysis, shown)


def print_report(console: "Console", analysis: AnyAnalysis, shown: Disclosure, *, everything: bool) -> None:
    from inspector.report import terminal, usage_terminal

    if isinstance(analysis, Analysis):
        terminal.print_report(console, analysis, shown, everything=everything)
    else:
        usage_terminal.print_usage(console, analysis, shown, everything=everything)
