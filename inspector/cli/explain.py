"""`prefix-inspect explain`."""

from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, replaying


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.files)
@click.argument("index", metavar="NUMBER")
@replaying.replay_options
def explain(
    files: tuple[str, ...],
    index: str,
    replicas: int,
    router: str | None,
    redact: bool,
    everything: bool,
    **given: Any,
) -> None:
    """Show one request block by block, against its nearest earlier one.

    NUMBER is the one that it has in the report or on the dashboard. Pass the options that you gave `analyze`.

    \b
    Example:
      prefix-inspect explain prompts.jsonl 7
    """
    from inspector.analysis.usage import UsageAnalysis
    from inspector.cli.progress import progress_line
    from inspector.logs.errors import redacting
    from inspector.prompts.encoder import Encoder
    from inspector.report import either
    from inspector.report.explanation import print_explanation
    from inspector.report.usage_terminal import print_call
    from inspector.reporting import report_on
    from inspector.server_settings import for_log
    from inspector.settings import Settings

    settings, number = Settings(**given), index.removeprefix("#")
    with progress_line() as progress, redacting(redact):
        log = settings.read(files)
        settings = for_log(settings, log)
        encoder = Encoder(settings.text(), log)
        known = {str(own): own for own in log.indexes()}
        if number not in known:
            raise UserError(
                f"There is no request {index}. The numbers go from {min(known.values())} to {max(known.values())}."
            )
        analysis = report_on(settings, log, encoder, replicas, router, progress)
    shown = either.disclosure(analysis, encoder, redact)
    for skip in either.skipped(analysis):
        if skip.index == known[number]:
            raise UserError(f"Request {number} was skipped. {skip.place}: {shown.reason(skip)}")
    if isinstance(analysis, UsageAnalysis) or known[number] not in analysis.reports:
        call = next(call for call in (*log.requests, *log.promptless) if call.index == known[number])
        print_call(replaying.console(), call, analysis if isinstance(analysis, UsageAnalysis) else None)
        return
    print_explanation(replaying.console(), analysis, analysis.reports[known[number]], shown, everything)
    replaying.warn(analysis.warnings)
