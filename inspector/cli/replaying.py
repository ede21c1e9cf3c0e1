"""What `analyze`, `explain` and `compare` share: the cache's options, and printing."""

import io
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from inspector.cli import completion, options
from inspector.simulation.choices import HOSTED_CACHES, MOST_REPLICAS, ROUTERS

if TYPE_CHECKING:
    from rich.console import Console

_PIPED_WIDTH = 110


def replay_options(command: options.F) -> options.F:
    return options.combined(
        options.shared(default_pool="unlimited"),
        options.server(more_caches=HOSTED_CACHES),
        click.option(
            "--cache-rules",
            metavar="FILE.toml",
            shell_complete=completion.files,
            help="Changes to the hosted caches' numbers.",
        ),
        click.option(
            "--prices",
            metavar="INPUT,CACHED[,WRITE]",
            help="Of a million tokens. WRITE is for the shorter lifetime.  [default: the model's listed ones]",
        ),
        click.option(
            "--replicas",
            type=click.IntRange(1, MOST_REPLICAS),
            default=1,
            metavar="N",
            help="Replicas, each with a cache of --num-blocks.",
        ),
        click.option("--router", type=click.Choice(ROUTERS), help="How requests reach them.  [default: round-robin]"),
        click.option("--redact", is_flag=True, help="Leave all prompt text out."),
        click.option("--all", "everything", is_flag=True, help="Shorten no list."),
    )(command)


def console() -> "Console":
    from rich.console import Console

    class Piped(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Piped(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)


def warn(warnings: Iterable[str]) -> None:
    from inspector.wording import visible

    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
