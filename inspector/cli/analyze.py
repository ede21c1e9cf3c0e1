"""`prefix-inspect analyze`."""

import sys
from typing import Any

import click

from engine.errors import UserError
from engine.optional import require_torch
from inspector.cli import completion, options, outputs, reporting, results
from inspector.cli.options import ENGINE
from inspector.config.settings import OPTIONS, OUTPUT, Settings


@click.command(cls=options.Command, short_help="Say why a log misses the cache, and what would fix it.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@reporting.settings_options
@results.report_options
@options.file_option(OUTPUT, "--write-fixed", "OUT.jsonl", "Write the log with its fixes made.")
@options.count_option("--steps", "With --write-fixed, make only the fixes of the first N findings.", None, OUTPUT)
@reporting.output_options
@results.gate_options
@options.option(
    ENGINE, "--engine", "use_engine", is_flag=True, help="Run the real model, and measure first-token times."
)
@options.count_option("--max-tokens", "Tokens that --engine generates.  [default: 1]", 1, ENGINE)
@reporting.work_options
def analyze(
    files: tuple[str, ...],
    write_fixed: str | None,
    steps: int | None,
    use_engine: bool,
    max_tokens: int,
    jobs: int | None,
    cluster: str | None,
    in_memory: bool,
    **given: Any,
) -> None:
    """Replay a request log on the cache, and say why it misses and what would fix it.

    The format is detected: requests, a server's log, or the export of a tracer, a gateway or a coding agent. FILE may
    be compressed, a folder, a pattern, - for standard input, or a bundled log such as sample:clock_first. agent:
    stands for the sessions of all your coding agents, and agent:claude-code for those of one.

    \b
    Examples:
      prefix-inspect analyze prompts.jsonl
      prefix-inspect analyze agent: --since 7d
      prefix-inspect analyze prompts.jsonl --num-blocks 2048 --replicas 4
      prefix-inspect analyze prompts.jsonl --model openai/gpt-oss-20b --cache-memory 40GiB --step-ms 20
      prefix-inspect analyze prompts.jsonl --cache llama.cpp --slots 2
      prefix-inspect analyze prompts.jsonl --cache anthropic --group-by session
      prefix-inspect analyze prompts.jsonl --write-fixed fixed.jsonl --html report.html
      prefix-inspect analyze prompts.jsonl --fail-under 80%
    """
    from msgspec.structs import replace

    from inspector.analysis.run import analyze_log
    from inspector.cli import fixed_copy
    from inspector.config.baseline import with_baseline
    from inspector.config.inputs import read_log
    from inspector.logs.files.paths import expand

    settings = Settings(**{name: given.pop(name) for name in OPTIONS}, redact=given["redact"])
    wanted = results.Wanted.of(**given)
    if max_tokens != 1 and not use_engine:
        raise click.UsageError("--max-tokens needs --engine: a replay runs no model.")
    if use_engine:
        settings.check_for_engine("Leave out --engine to replay others.")
        require_torch("Or leave out --engine: a replay needs no model.")
    if steps and not write_fixed:
        raise click.UsageError("--steps needs --write-fixed.")
    if wanted.redact and write_fixed:
        raise click.UsageError("--write-fixed writes prompts, which --redact leaves out. Pass one.")
    written = {**wanted.files, "--write-fixed": write_fixed}
    read = [str(listed.file) for listed in expand(files)] if any(written.values()) else []
    outputs.check_outputs(written, (*read, given["baseline"], settings.chat_template, settings.cache_rules))
    stored = wanted.baseline_settings

    # With --all or --write-fixed, every request's text is needed at the end.
    with reporting.working(jobs, cluster, in_memory or wanted.everything or bool(write_fixed)) as budget:
        budget = replace(budget, steps=steps)
        if use_engine:
            from inspector.analysis.engine_run import analyze_on_engine

            log = read_log(files, settings, budget.workers, budget.progress)
            analysis = analyze_on_engine(log, with_baseline(settings, stored, log), max_tokens, budget)
        else:
            analysis = analyze_log(files, settings, budget, stored)
    if write_fixed and analysis.facts.why_unpredicted:
        raise UserError(f"{analysis.facts.why_unpredicted}, so no fix is replayed. Leave out --write-fixed.")
    if not results.show(analysis, wanted, (write_fixed, lambda name: fixed_copy.write(name, analysis, steps))):
        sys.exit(results.GATE_FAILED)
