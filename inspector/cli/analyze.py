"""`prefix-inspect analyze`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine.config import DEFAULT_BLOCK_SIZE, EngineConfig
from engine.errors import UserError
from inspector.cli import options

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis
    from inspector.logs.encoder import Encoder

_PIPED_WIDTH = 110


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.model
@options.chat_template
@options.block_size
@click.option(
    "--num-blocks",
    type=options.POSITIVE,
    metavar="N",
    help="Usable blocks in the cache.  [default: unlimited]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--per-request", metavar="OUT.jsonl", help="Write one line for each request.")
@click.option("--engine", "use_engine", is_flag=True, help="Run the real model, and measure first-token times.")
@click.option(
    "--max-tokens",
    type=options.POSITIVE,
    default=1,
    metavar="N",
    help="Tokens that --engine generates.  [default: 1]",
)
@options.device
@options.dtype
def analyze(
    files: tuple[str, ...],
    model: str | None,
    chat_template: str | None,
    block_size: int | None,
    num_blocks: int | None,
    as_json: bool,
    per_request: str | None,
    use_engine: bool,
    max_tokens: int,
    device: str,
    dtype: str,
) -> None:
    """Replay a request log on the cache, and report its hits and misses.

    \b
    Examples:
      prefix-inspect analyze prompts.jsonl
      prefix-inspect analyze prompts.jsonl --num-blocks 2048 --json
      prefix-inspect analyze prompts.jsonl --engine
    """
    from inspector.analysis.run import measure, predict
    from inspector.cli.progress import progress_line
    from inspector.logs.encoder import Encoder, TextOptions
    from inspector.logs.reader import read_logs
    from inspector.report.as_json import summary

    if not use_engine and (max_tokens, device, dtype) != (1, "auto", "auto"):
        raise click.UsageError("--max-tokens, --device and --dtype need --engine: a replay runs no model.")
    if per_request:
        _check_output(Path(per_request), files)
    block_size = block_size or DEFAULT_BLOCK_SIZE
    encoder = Encoder(TextOptions(model, chat_template))
    with progress_line() as progress:
        progress("Reading the log")
        log = read_logs(files)
        progress("Loading the tokenizer")
        if use_engine:
            config = EngineConfig(
                encoder.options.model_name,
                device,
                dtype,
                block_size,
                num_blocks or 1,
                fit_memory=num_blocks is None,
            )
            analysis = measure(log, encoder, config, max_tokens, progress)
        else:
            analysis = predict(log, encoder, block_size, num_blocks, progress)
    if per_request:
        _write_per_request(Path(per_request), analysis)
    if as_json:
        click.echo(json.dumps(summary(analysis), indent=2))
    else:
        _print(analysis, encoder)
    _warn(analysis, as_json)


def _check_output(path: Path, inputs: Sequence[str]) -> None:
    """Before the work, which with --engine can be long."""
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"Cannot write {path}. Give --per-request a file name in a folder that exists.")
    for file in inputs:
        with contextlib.suppress(OSError):
            if path.samefile(file):
                raise UserError(f"--per-request would overwrite the log {file}. Choose another name.")


def _write_per_request(path: Path, analysis: "Analysis") -> None:
    from inspector.report.as_json import per_request

    try:
        with path.open("w", encoding="utf-8") as out:
            out.writelines(json.dumps(line) + "\n" for line in per_request(analysis))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def _print(analysis: "Analysis", encoder: "Encoder") -> None:
    import io

    from rich.console import Console

    from inspector.report.terminal import print_report

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)
    print_report(console, analysis, encoder.quote)


def _warn(analysis: "Analysis", as_json: bool) -> None:
    from inspector.wording import count, visible

    warnings = list(analysis.warnings)
    if analysis.skipped and (as_json or not sys.stdout.isatty()):
        first = analysis.skipped[0]
        warnings.append(f"Skipped {count(len(analysis.skipped), 'record')}. {first.place}: {first.reason}")
    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
