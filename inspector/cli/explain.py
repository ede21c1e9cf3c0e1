"""`prefix-inspect explain`."""

from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, replaying


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.files)
@click.argument("index", metavar="INDEX")
@replaying.replay_options
def explain(
    files: tuple[str, ...],
    index: str,
    cache: str,
    replicas: int,
    router: str | None,
    redact: bool,
    everything: bool,
    **given: Any,
) -> None:
    """Show one request block by block, against its nearest earlier one.

    INDEX counts from 0, as in the report. Pass the options that you gave `analyze`.

    \b
    Example:
      prefix-inspect explain prompts.jsonl 7
    """
    from inspector.cli.progress import progress_line
    from inspector.prompts.encoder import Encoder
    from inspector.report.disclosure import Disclosure
    from inspector.report.explanation import print_explanation
    from inspector.settings import Settings

    settings, number = Settings(**given), index.removeprefix("#")
    with progress_line() as progress:
        log = settings.read(files)
        request = next((request for request in log.requests if str(request.index) == number), None)
        if request is None:
            last = max(request.index for request in log.requests)
            raise UserError(f"There is no request {index}. INDEX is a number from 0 to {last}.")
        encoder = Encoder(settings.text(), log)
        analysis = settings.predict(log, encoder, cache, replicas, router, progress)
    shown = Disclosure(encoder.quote, redact)
    if request.index not in analysis.outcomes:
        skip = next(skip for skip in analysis.skipped if skip.place == request.place)
        raise UserError(f"Request {number} was skipped. {skip.place}: {shown.reason(skip)}")
    print_explanation(replaying.console(), analysis, analysis.outcomes[request.index], shown, everything)
    replaying.warn(analysis.warnings)
