"""`prefix-inspect explain`."""

import re
from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, options, reporting
from inspector.config.settings import Settings


@click.command(cls=options.Command, short_help="Show why one request of a log missed.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@click.argument("number", metavar="NUMBER")
@reporting.settings_options
@reporting.output_options
@reporting.work_options
def explain(
    files: tuple[str, ...],
    number: str,
    redact: bool,
    everything: bool,
    jobs: int | None,
    cluster: str | None,
    in_memory: bool,
    **given: Any,
) -> None:
    """Show one request block by block, against its nearest earlier one.

    NUMBER is the one that it has in the report or on the dashboard. Pass the options that you gave `analyze`.

    \b
    Example:
      prefix-inspect explain prompts.jsonl 7
    """
    from msgspec.structs import replace

    from inspector.analysis.run import analyze_log
    from inspector.diagnosis.miss_report import MissReport
    from inspector.report.explanation import explanation
    from inspector.report.redactor import Redactor
    from inspector.report.view import View

    index = int(found[1]) if (found := re.fullmatch("#?([0-9]{1,18})", number)) else -1
    with reporting.working(jobs, cluster, in_memory) as budget:
        analysis = analyze_log(files, Settings(**given, redact=redact), replace(budget, explain_index=index))
    view = View(analysis, Redactor(analysis.encoder, redact), everything, reporting.terminal_width())
    for skip in analysis.skipped:
        if skip.index == index:
            raise UserError(f"Request {index} was skipped. {skip.place}: {view.redactor.reason(skip)}")
    unreplayed = (MissReport.unreplayed(request) for request in analysis.unreplayed if request.index == index)
    report = analysis.history.get(index) or next(unreplayed)
    reporting.print_report(explanation(view, report))
    reporting.warn(map(view.redactor.message, analysis.warnings) if report.prompt.num_tokens else ())
