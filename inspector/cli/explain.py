"""`prefix-inspect explain`."""

from itertools import chain
from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, replaying


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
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
    from msgspec.structs import replace

    from inspector.analysis.usage import UsageAnalysis
    from inspector.config.choose_pipeline import report_on
    from inspector.config.server_settings import for_log
    from inspector.config.settings import Settings
    from inspector.logs.errors import redacting
    from inspector.prompts.encoder import Encoder
    from inspector.report import either
    from inspector.report.explanation import print_explanation
    from inspector.report.usage_terminal import print_call

    work, number = replaying.Work.take(given), index.removeprefix("#")
    settings = Settings(**given)
    with work.resources() as resources, redacting(redact):
        log = settings.store(files, resources.workers, resources.progress)
        settings = for_log(settings, log)
        encoder, known = Encoder(settings.text(), log), log.indexes()
        if (wanted := next((own for own in known if str(own) == number), None)) is None:
            raise UserError(f"There is no request {index}. The numbers go from {min(known)} to {max(known)}.")
        analysis = report_on(settings, log, encoder, replicas, router, replace(resources, wanted=wanted))
    shown = either.disclosure(analysis, encoder, redact)
    for skip in either.skipped(analysis):
        if skip.index == wanted:
            raise UserError(f"Request {number} was skipped. {skip.place}: {shown.reason(skip)}")
    if isinstance(analysis, UsageAnalysis) or wanted not in analysis.reports:
        call = next(call for call in chain(log.promptless, log.requests) if call.index == wanted)
        print_call(replaying.console(), call, analysis if isinstance(analysis, UsageAnalysis) else None)
        return
    print_explanation(replaying.console(), analysis, analysis.reports[wanted], shown, everything)
    replaying.warn(analysis.warnings)
