"""What `analyze` and `explain` share: the cache's options, the replay, and printing."""

import io
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click

from inspector.cli import options

if TYPE_CHECKING:
    from rich.console import Console

    from inspector.analysis.result import Analysis
    from inspector.logs.encoder import Encoder
    from inspector.logs.request import Log
    from inspector.settings import Settings

CACHES = ("vllm", "vllm-0.23", "radix")
ROUTERS = ("round-robin", "sticky", "prefix")
_MOST_REPLICAS = 4096
_PIPED_WIDTH = 110


def replay_options(command: options.F) -> options.F:
    return options.combined(
        options.shared(default_pool="unlimited"),
        click.option(
            "--cache", type=click.Choice(CACHES), default="vllm", help="Whose rules to follow.  [default: vllm]"
        ),
        click.option(
            "--replicas",
            type=click.IntRange(1, _MOST_REPLICAS),
            default=1,
            metavar="N",
            help="Replicas, each with a cache of --num-blocks.",
        ),
        click.option("--router", type=click.Choice(ROUTERS), help="How requests reach them.  [default: round-robin]"),
        click.option("--redact", is_flag=True, help="Leave all prompt text out."),
        click.option("--all", "everything", is_flag=True, help="Shorten no list."),
    )(command)


def predict(
    log: "Log",
    encoder: "Encoder",
    shared: "Settings",
    fleet: tuple[str, int, str | None],
    progress: Callable[[str], None],
) -> "Analysis":
    """`fleet` is the cache's rules, the replicas and the router."""
    from inspector.analysis import run
    from inspector.analysis.replay import CacheOptions

    rules, replicas, router = fleet
    if router and replicas == 1:
        raise click.UsageError("--router needs --replicas 2 or more.")
    if shared.device != "auto" or (shared.dtype != "auto" and shared.cache_memory is None):
        raise click.UsageError("--device and --dtype need --engine, or --dtype --cache-memory: a replay runs no model.")
    block_size = shared.block_size_for(log)
    num_blocks, warnings = shared.pool_size(block_size, rules)
    cache = CacheOptions(rules, block_size, num_blocks, replicas, router or ROUTERS[0])
    analysis = run.predict(log, encoder, cache, progress)
    analysis.warnings.extend(warnings)
    return analysis


def console() -> "Console":
    from rich.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)


def warn(warnings: Iterable[str]) -> None:
    from inspector.wording import visible

    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
