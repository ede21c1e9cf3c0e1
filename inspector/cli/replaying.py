"""What `analyze`, `explain` and `compare` share: the cache's options, and printing."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from inspector.cli import completion, options
from inspector.predict.choices import HOSTED_CACHES, MOST_JOBS, MOST_REPLICAS, ROUTERS

if TYPE_CHECKING:
    from rich.console import Console

    from inspector.analysis.resources import Resources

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
        click.option(
            "--jobs",
            "-j",
            type=click.IntRange(1, MOST_JOBS),
            metavar="N",
            help="Processes to work on.  [default: one for each core, if the log is long enough to gain]",
        ),
        click.option("--cluster", metavar="ADDRESS", help="Work on the Dask cluster with this scheduler."),
        click.option(
            "--in-memory", is_flag=True, help="Hold even a long log in memory, so that nothing is forgotten or scaled."
        ),
    )(command)


class Work(NamedTuple):
    """The options that say where the work is done."""

    jobs: int | None
    cluster: str | None
    in_memory: bool

    @staticmethod
    def take(given: dict[str, Any]) -> "Work":
        work = Work(*map(given.pop, Work._fields))
        if work.jobs and work.cluster:
            raise click.UsageError("--jobs and --cluster both say where to work. Pass one.")
        return work

    @contextmanager
    def resources(self, *, needs_text: bool = False) -> Iterator["Resources"]:
        """With `needs_text`, the command will go through every request's text at the end."""
        from inspector.analysis.resources import Resources
        from inspector.cli.progress import progress_line
        from inspector.runtime.workers import Workers

        if self.jobs == 1:
            # One job is one core, and the tokenizer would use them all.
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        with progress_line() as progress, Workers(self.jobs, self.cluster) as workers:
            yield Resources(workers, progress, self.in_memory or needs_text)


def console() -> "Console":
    from rich.console import Console

    class Piped(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Piped(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)


def warn(warnings: Iterable[str]) -> None:
    from inspector.runtime.wording import visible

    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
