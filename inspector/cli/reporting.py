"""What `analyze`, `explain` and `compare` share: their options, where they work, and printing."""

import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from inspector.cli import options
from inspector.config.settings import OPTIONS, OUTPUT
from inspector.logs.errors import is_path, redacting

if TYPE_CHECKING:
    from inspector.analysis.budget import Budget
    from inspector.report.parts import Section

_PIPED_WIDTH = 110
_MOST_JOBS = 256
_PATH_PARAMETERS = ("before", "after", "chat_template", "cache_rules", "baseline", "html", "per_request", "log")

settings_options = options.settings(*OPTIONS.keys() - {"group_by"}, default_pool="unlimited")


def _with_redacted_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**given: Any) -> None:
        paths = [*given.get("files", ()), *map(given.get, _PATH_PARAMETERS)]
        paths += [name for name in (given["model"], given["tokenizer"]) if name and is_path(name)]
        with redacting(given["redact"], paths):
            command(**given)

    return run


output_options = options.combined(
    (
        options.option(OUTPUT, "--redact", is_flag=True, help="Leave all prompt text and file paths out."),
        options.option(OUTPUT, "--all", "everything", is_flag=True, help="Shorten no list."),
        _with_redacted_errors,
    )
)
_JOBS_HELP = "Processes to work on.  [default: one for each core, if the log is long enough to gain]"
_IN_MEMORY_HELP = "Hold even a long log in memory, so that nothing is forgotten or scaled."
work_options = options.combined(
    (
        options.option(options.WORK, "--jobs", "-j", type=click.IntRange(1, _MOST_JOBS), metavar="N", help=_JOBS_HELP),
        options.option(
            options.WORK, "--cluster", metavar="ADDRESS", help="Work on the Dask cluster with this scheduler."
        ),
        options.option(options.WORK, "--in-memory", is_flag=True, help=_IN_MEMORY_HELP),
    )
)


@contextmanager
def working(jobs: int | None, cluster: str | None, in_memory: bool) -> Iterator["Budget"]:
    from inspector.analysis.budget import Budget
    from inspector.cli.progress import progress_line
    from inspector.runtime.workers import Workers

    if jobs and cluster:
        raise click.UsageError("--jobs and --cluster both say where to work. Pass one.")
    if jobs == 1:
        # One job is one core, and the tokenizer would use them all.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with progress_line() as progress, Workers(jobs, cluster) as workers:
        yield Budget(workers, progress, in_memory)


def terminal_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH


def print_report(sections: "Iterable[Section]") -> None:
    from rich.console import Console

    from inspector.report.parts import print_sections

    class Piped(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    print_sections(Piped(width=terminal_width(), highlight=False), sections)


def print_json(value: Any) -> None:
    from msgspec import to_builtins

    click.echo(json.dumps(to_builtins(value), indent=2))


def warn(warnings: Iterable[str]) -> None:
    from inspector.runtime.wording import visible

    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
