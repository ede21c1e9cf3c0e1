"""`prefix-inspect watch`, which is also what runs when no command is given."""

import sys
from collections.abc import Callable
from typing import TypeVar

import click

from engine.config import DEFAULT_BLOCK_SIZE, EngineConfig
from engine.errors import UserError
from inspector.cli import options

F = TypeVar("F", bound=Callable[..., object])

_LEAST_BLOCKS = 256
# Without it a fast device ends each reply before the next prompt comes, and no block is ever shared.
_DECODE_SECONDS = 0.08


def dashboard_options(command: F) -> F:
    shared = (
        options.model,
        options.chat_template,
        options.block_size,
        click.option(
            "--num-blocks",
            type=options.POSITIVE,
            metavar="N",
            help="Usable blocks in the cache.  [default: fits the log]",
        ),
        options.device,
        options.dtype,
        click.option(
            "--max-tokens",
            type=options.POSITIVE,
            default=32,
            metavar="N",
            help="The longest reply.  [default: 32]",
        ),
        click.option(
            "--interval",
            type=click.FloatRange(0),
            default=1.2,
            metavar="SECONDS",
            help="The least time between prompts; 0 plays at full speed.  [default: 1.2]",
        ),
    )
    for option in reversed(shared):
        command = option(command)
    return command


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE...]")
@dashboard_options
def watch(
    files: tuple[str, ...],
    model: str | None,
    chat_template: str | None,
    block_size: int | None,
    num_blocks: int | None,
    device: str,
    dtype: str,
    max_tokens: int,
    interval: float,
) -> None:
    """Open the dashboard on a real model, and play your log through it.

    \b
    Examples:
      prefix-inspect watch prompts.jsonl
      prefix-inspect watch prompts.jsonl --num-blocks 128 --interval 0
    """
    from engine.cache.keys import blocks_for
    from engine.process.parent import EngineProcess
    from inspector.live.session import Session
    from inspector.logs.encoder import Encoder, TextOptions
    from inspector.logs.reader import read_logs
    from inspector.logs.samples import TOUR_TOKENS, tour
    from inspector.tui.app import InspectorApp

    log = read_logs(files) if files else tour()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("The dashboard needs a terminal. For a pipe or a script, use `prefix-inspect analyze FILE`.")
    block_size = block_size or DEFAULT_BLOCK_SIZE
    encoder = Encoder(TextOptions(model, chat_template))
    config = EngineConfig(
        model=encoder.options.model_name,
        device=device,
        dtype=dtype,
        block_size=block_size,
        num_blocks=num_blocks or blocks_for(_LEAST_BLOCKS * DEFAULT_BLOCK_SIZE if files else TOUR_TOKENS, block_size),
        fit_memory=bool(files) and num_blocks is None,
        min_decode_seconds=_DECODE_SECONDS if interval else 0.0,
        spare_a_core=True,
    )
    with EngineProcess() as process:
        session = Session(process, config, encoder, log, max_tokens=max_tokens, interval=interval)
        app = InspectorApp(session)
        app.run()
    if session.view.failure:
        raise UserError(session.view.failure)
    sys.exit(app.return_code)
