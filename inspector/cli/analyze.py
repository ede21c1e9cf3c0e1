"""`prefix-inspect analyze`."""

import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine.config import DEFAULT_MODEL
from engine.errors import UserError
from inspector.cli import options

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis
    from inspector.logs.encoder import Encoder
    from inspector.logs.request import Log

CACHES = ("vllm", "vllm-0.23", "radix")
_PIPED_WIDTH = 110


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.shared(default_pool="unlimited")
@click.option("--cache", type=click.Choice(CACHES), default="vllm", help="Whose rules to follow.  [default: vllm]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--per-request", metavar="OUT.jsonl", help="Write one line for each request.")
@click.option("--strict", is_flag=True, help="Exit with 2 if any record is skipped.")
@click.option("--engine", "use_engine", is_flag=True, help="Run the real model, and measure first-token times.")
@options.count_option("--max-tokens", "Tokens that --engine generates.  [default: 1]", 1)
def analyze(
    files: tuple[str, ...],
    cache: str,
    as_json: bool,
    per_request: str | None,
    strict: bool,
    use_engine: bool,
    max_tokens: int,
    **given: Any,
) -> None:
    """Replay a request log on the cache, and report its hits and misses.

    The format is detected. FILE may be gzipped, or - for standard input.

    \b
    Examples:
      prefix-inspect analyze prompts.jsonl
      prefix-inspect analyze prompts.jsonl --num-blocks 2048 --json
      prefix-inspect analyze prompts.jsonl --engine
    """
    from inspector.analysis.run import measure
    from inspector.cli.progress import progress_line
    from inspector.logs.encoder import Encoder
    from inspector.report.as_json import summary

    shared = options.Shared(**given)
    if not use_engine and (max_tokens, shared.device) != (1, "auto"):
        raise click.UsageError("--max-tokens and --device need --engine: a replay runs no model.")
    if not use_engine and shared.dtype != "auto" and shared.cache_memory is None:
        raise click.UsageError("--dtype needs --engine or --cache-memory: it does not change what hits.")
    if use_engine and cache != "vllm":
        raise click.UsageError(f"The engine follows vLLM's current rules. Leave out --engine to replay on {cache}.")
    if per_request:
        _check_output(Path(per_request), files)
    with progress_line() as progress:
        progress("Reading the log")
        log = shared.read(files)
        progress("Loading the tokenizer")
        encoder = Encoder(shared.text(), log, use_server_ids=not use_engine)
        if use_engine:
            analysis = measure(log, encoder, shared.engine_config(log), max_tokens, progress)
        else:
            analysis = _predict(log, encoder, shared, cache, progress)
    if per_request:
        _write_per_request(Path(per_request), analysis)
    if as_json:
        click.echo(json.dumps(summary(analysis), indent=2))
    else:
        _print(analysis, encoder)
    _warn(analysis, as_json, strict)


def _predict(
    log: "Log", encoder: "Encoder", shared: options.Shared, rules: str, progress: Callable[[str], None]
) -> "Analysis":
    from inspector.analysis.replay import CacheOptions
    from inspector.analysis.run import predict
    from inspector.analysis.sizing import blocks_in

    block_size, num_blocks = shared.block_size_for(log), shared.num_blocks
    warnings: list[str] = []
    if shared.cache_memory is not None:
        model = shared.model or shared.tokenizer or DEFAULT_MODEL
        num_blocks, warnings = blocks_in(shared.cache_memory, model, shared.dtype, block_size, rules)
        if not encoder.options.names_tokenizer:
            warnings.append(f"--cache-memory is counted in blocks of {model}, which are small. Pass your --model.")
    analysis = predict(log, encoder, CacheOptions(rules, block_size, num_blocks), progress)
    analysis.warnings.extend(warnings)
    return analysis


def _check_output(path: Path, inputs: Sequence[str]) -> None:
    """Before the work, which with --engine can be long."""
    if path.is_dir() or str(path) == "-" or not path.parent.is_dir():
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


def _warn(analysis: "Analysis", as_json: bool, strict: bool) -> None:
    from inspector.wording import skipped_text, visible

    warnings = list(analysis.warnings)
    # In a terminal, the report has just listed them.
    if analysis.skipped and not strict and (as_json or not sys.stdout.isatty()):
        warnings.append(skipped_text(analysis.skipped))
    for warning in warnings:
        click.echo(f"{click.style('Warning:', fg='yellow')} {visible(warning)}", err=True)
    if analysis.failure:
        raise UserError(analysis.failure)
    if analysis.skipped and strict:
        raise UserError(f"--strict: {skipped_text(analysis.skipped)}")
