"""`prefix-inspect analyze`."""

import math
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from engine.errors import UserError
from engine.torch_check import require_torch
from inspector.cli import completion, options, outputs, reporting
from inspector.cli.options import ENGINE, GATES, F
from inspector.config.settings import OPTIONS, OUTPUT, Settings, flag

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis
    from inspector.report.gates import Gates
    from inspector.report.redactor import Redactor
    from inspector.report.schema import Summary

_GATE_FAILED = 1


def _rate_option(name: str, help: str, most: float = 1) -> Callable[[F], F]:
    def parse(_: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
        if given is None:
            return None
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(%?)", given.strip())
        # Without its sign, 25 may be meant as a percentage.
        if not found or (rate := float(found[1]) / (100 if found[2] else 1)) > (most if found[2] else 1):
            raise click.BadParameter(f"'{given}' is not a rate. Write it as 0.8 or 80%.", param=parameter)
        return rate

    return options.option(GATES, name, metavar="RATE", callback=parse, help=help)


@click.command(cls=options.Command, short_help="Say why a log misses the cache, and what would fix it.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@reporting.settings_options
@options.as_json("Print the report as JSON.")
@options.settings("group_by")
@options.per_request
@options.file_option(OUTPUT, "--html", "OUT.html", "Write the report as one self-contained page.")
@options.file_option(OUTPUT, "--write-fixed", "OUT.jsonl", "Write the log with its fixes made.")
@options.count_option("--steps", "With --write-fixed, make only the fixes of the first N findings.", None, OUTPUT)
@reporting.output_options
@options.option(GATES, "--fail-on-findings", is_flag=True, help="Exit with 1 if there is any finding.")
@options.option(
    GATES,
    "--allow",
    multiple=True,
    metavar="KIND|PLACE",
    help="A finding that is meant, as in compaction, tool_set_changed or system. Can be repeated.",
)
@_rate_option("--fail-under", "Exit with 1 if the predicted or the reported hit rate is below this: 0.8 or 80%.")
@_rate_option("--fail-under-reported", "Exit with 1 if the server's own counts in the log are below this rate.")
@options.option(
    GATES,
    "--fail-over-cost",
    type=click.FloatRange(0),
    metavar="DOLLARS",
    help="Exit with 1 if the input of 1,000 requests costs more than this.",
)
@options.file_option(
    GATES,
    "--baseline",
    "REPORT.json",
    "Exit with 1 if the hit rate is below this report's, or a request has more uncached tokens.",
)
@_rate_option("--tolerance", "How far below the baseline's the rate may be.  [default: 1%]")
@_rate_option("--uncached-tolerance", "How many more uncached tokens are allowed.  [default: 25%]", math.inf)
@options.option(GATES, "--strict", is_flag=True, help="Exit with 2 if any record is skipped. A gate implies it.")
@options.option(
    ENGINE, "--engine", "use_engine", is_flag=True, help="Run the real model, and measure first-token times."
)
@options.count_option("--max-tokens", "Tokens that --engine generates.  [default: 1]", 1, ENGINE)
@reporting.work_options
def analyze(
    files: tuple[str, ...],
    redact: bool,
    everything: bool,
    as_json: bool,
    per_request: str | None,
    html: str | None,
    write_fixed: str | None,
    steps: int | None,
    baseline: str | None,
    strict: bool,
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
    from inspector.logs.notes import skipped_text
    from inspector.report import summary
    from inspector.report.gates import Gates, load_baseline
    from inspector.report.redactor import Redactor

    settings = Settings(**{name: given.pop(name) for name in OPTIONS}, redact=redact)
    for tolerance in ("tolerance", "uncached_tolerance"):
        if given[tolerance] is not None and not baseline:
            raise click.UsageError(f"{flag(tolerance)} needs --baseline.")
    if given["allow"] and not given["fail_on_findings"]:
        raise click.UsageError("--allow needs --fail-on-findings.")
    if max_tokens != 1 and not use_engine:
        raise click.UsageError("--max-tokens needs --engine: a replay runs no model.")
    if use_engine:
        settings.check_for_engine("Leave out --engine to replay others.")
        require_torch("Or leave out --engine: a replay needs no model.")
    if steps and not write_fixed:
        raise click.UsageError("--steps needs --write-fixed.")
    if redact and write_fixed:
        raise click.UsageError("--write-fixed writes prompts, which --redact leaves out. Pass one.")
    written = {"--per-request": per_request, "--html": html, "--write-fixed": write_fixed}
    read = [str(listed.file) for listed in expand(files)] if any(written.values()) else []
    outputs.check_outputs(written, (*read, baseline, settings.chat_template, settings.cache_rules))
    gates = Gates(baseline=load_baseline(baseline) if baseline else None, **given)
    stored = gates.baseline.settings if gates.baseline else {}

    # With --all or --write-fixed, every request's text is needed at the end.
    with reporting.working(jobs, cluster, in_memory or everything or bool(write_fixed)) as budget:
        budget = replace(budget, steps=steps)
        if use_engine:
            from inspector.analysis.engine_run import analyze_on_engine

            log = read_log(files, settings, budget.workers, budget.progress)
            analysis = analyze_on_engine(log, with_baseline(settings, stored, log), max_tokens, budget)
        else:
            analysis = analyze_log(files, settings, budget, stored)
    if write_fixed and analysis.facts.why_unpredicted:
        raise UserError(f"{analysis.facts.why_unpredicted}, so no fix is replayed. Leave out --write-fixed.")
    redactor, is_gated = Redactor(analysis.encoder, redact), gates != Gates()
    figures = summary.summarize(analysis, redactor) if as_json or is_gated else None
    writes: tuple[tuple[str | None, Callable[[str], None]], ...] = (
        (write_fixed, lambda name: fixed_copy.write(name, analysis, steps)),
        (per_request, lambda name: outputs.write_json_lines(name, summary.per_request(analysis, redactor))),
        (html, lambda name: _write_page(name, analysis, redactor, everything)),
    )
    # The work may have taken long, so a file that cannot be written costs neither the report nor the other files.
    failures = []
    for name, write in writes:
        try:
            if name:
                write(name)
        except UserError as error:
            failures.append(str(error))
    if as_json:
        reporting.print_json(figures)
    else:
        from inspector.report.sections import sections
        from inspector.report.view import View

        reporting.print_report(sections(View(analysis, redactor, everything, reporting.terminal_width())))
    reporting.warn(map(redactor.message, analysis.warnings))
    if failures or analysis.failure:
        raise UserError(" ".join(failures) or analysis.failure)
    if skipped := analysis.skipped:
        text = skipped_text([replace(skipped[0], reason=redactor.reason(skipped[0]))], analysis.num_skipped)
        if strict or is_gated:
            raise UserError(f"--strict, or a gate, allows no bad record. {text}")
        # In a terminal, the report has just listed them.
        if as_json or not sys.stdout.isatty():
            reporting.warn([text])
    if figures and is_gated:
        _check(gates, figures, redactor)


def _check(gates: "Gates", summary: "Summary", redactor: "Redactor") -> None:
    """Says how each gate went, and exits if one failed."""
    results = list(gates.results(summary))
    reporting.warn(map(redactor.message, gates.warnings(summary)))
    for passed, lines in results:
        label = click.style("Gate passed: ", fg="green") if passed else click.style("Gate failed: ", fg="red")
        click.echo(label + "\n".join(lines), err=True)
    if not all(result.passed for result in results):
        sys.exit(_GATE_FAILED)


def _write_page(name: str, analysis: "Analysis", redactor: "Redactor", everything: bool) -> None:
    from inspector.report.page import page
    from inspector.report.prose import headline
    from inspector.report.sections import sections
    from inspector.report.view import View

    text = page(headline(analysis)[0].lower(), sections(View(analysis, redactor, everything)))
    outputs.write(name, [text], private=not redactor.redact)
