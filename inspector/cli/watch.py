"""`prefix-inspect watch`, which is also what runs when no command is given."""

import os
import sys
from dataclasses import replace
from typing import Any

import click

from engine.errors import UserError
from inspector.cli import options, replaying

# The least that a pool for the user's own log holds.
_LEAST_TOKENS = 4096
# Without it a fast device ends each reply before the next prompt comes, and no block is ever shared.
_DECODE_SECONDS = 0.08


def dashboard_options(command: options.F) -> options.F:
    command = click.option(
        "--interval",
        type=click.FloatRange(0),
        default=1.2,
        metavar="SECONDS",
        help="The least time between prompts; 0 plays at full speed.  [default: 1.2]",
    )(command)
    command = options.count_option("--max-tokens", "The longest reply.  [default: 32]", 32)(command)
    return options.shared(default_pool="fits the log")(command)


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE...]")
@dashboard_options
def watch(files: tuple[str, ...], max_tokens: int, interval: float, **given: Any) -> None:
    """Open the dashboard on a real model, and play your log through it.

    \b
    Examples:
      prefix-inspect watch prompts.jsonl
      prefix-inspect watch prompts.jsonl --num-blocks 128 --interval 0
    """
    from engine.cache.keys import blocks_for
    from engine.process.parent import EngineProcess
    from inspector.cli.progress import progress_line
    from inspector.live.session import Session
    from inspector.logs.encoder import Encoder
    from inspector.logs.samples import TOUR_TOKENS, tour
    from inspector.tui.app import InspectorApp
    from inspector.wording import skipped_text

    shared = options.Shared(**given)
    if not files and (shared.format or shared.field or shared.tenant_field):
        raise click.UsageError("--format, --field and --tenant-field need a log: prefix-inspect watch FILE.")
    with progress_line() as progress:
        progress("Reading the log")
        log = shared.read(files) if files else tour()
    _need_terminal(log_was_piped="-" in files)
    config = shared.engine_config(log, min_decode_seconds=_DECODE_SECONDS if interval else 0.0, spare_a_core=True)
    if config.fit_memory:
        num_blocks = blocks_for(_LEAST_TOKENS if files else TOUR_TOKENS, config.block_size)
        config = replace(config, num_blocks=num_blocks, fit_memory=bool(files))
    # The tour mixes applications, so each of its prompts gets the template that suits it.
    encoder = Encoder(shared.text(), log if files else None, use_server_ids=False)
    with EngineProcess() as process:
        session = Session(process, config, encoder, log, max_tokens=max_tokens, interval=interval)
        app = InspectorApp(session)
        app.run()
    replaying.warn([skipped_text(log.skipped)] if log.skipped else [])
    if session.view.failure:
        raise UserError(session.view.failure)
    sys.exit(app.return_code)


def _need_terminal(log_was_piped: bool) -> None:
    if log_was_piped and sys.stdout.isatty():
        # The keys come from the terminal that standard output goes to.
        terminal = os.open(os.ttyname(sys.stdout.fileno()), os.O_RDWR)
        os.dup2(terminal, 0)
        os.close(terminal)
    if not (os.isatty(0) and sys.stdout.isatty()):
        raise UserError("The dashboard needs a terminal. For a pipe or a script, use `prefix-inspect analyze FILE`.")
