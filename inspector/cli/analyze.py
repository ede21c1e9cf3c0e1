"""`prefix-inspect analyze`."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from engine.errors import UserError
from engine.torch_check import require_torch
from inspector.cli import completion, gating, options, outputs, replaying

if TYPE_CHECKING:
    from inspector.report.disclosure import Disclosure
    from inspector.report.either import AnyAnalysis


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@replaying.replay_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--group-by", metavar="FIELD", help="List the rate by model, session, tenant, app, release or any field's path."
)
@options.per_request
@click.option(
    "--html", metavar="OUT.html", shell_complete=completion.files, help="Write the report as one self-contained page."
)
@click.option(
    "--write-fixed", metavar="OUT.jsonl", shell_complete=completion.files, help="Write the log with its fixes made."
)
@click.option("--strict", is_flag=True, help="Exit with 2 if any record is skipped. A gate implies it.")
@gating.gate_options
@click.option("--engine", "use_engine", is_flag=True, help="Run the real model, and measure first-token times.")
@options.count_option("--max-tokens", "Tokens that --engine generates.  [default: 1]", 1)
def analyze(
    files: tuple[str, ...],
    replicas: int,
    router: str | None,
    redact: bool,
    everything: bool,
    as_json: bool,
    per_request: str | None,
    html: str | None,
    write_fixed: str | None,
    strict: bool,
    use_engine: bool,
    max_tokens: int,
    **given: Any,
) -> None:
    """Replay a request log on the cache, and say why it misses and what would fix it.

    The format is detected: requests, a server's log, or the export of a tracer, a gateway or a coding agent. FILE may
    be compressed, a folder, a pattern, - for standard input, or a bundled log such as sample:clock_first.

    \b
    Examples:
      prefix-inspect analyze prompts.jsonl
      prefix-inspect analyze prompts.jsonl --num-blocks 2048 --replicas 4
      prefix-inspect analyze prompts.jsonl --model openai/gpt-oss-20b --cache-memory 40GiB --step-ms 20
      prefix-inspect analyze prompts.jsonl --cache llama.cpp --slots 2
      prefix-inspect analyze prompts.jsonl --cache anthropic --group-by session
      prefix-inspect analyze prompts.jsonl --write-fixed fixed.jsonl --html report.html
      prefix-inspect analyze prompts.jsonl --fail-under 80%
    """
    from inspector.analysis.usage import UsageAnalysis
    from inspector.config.choose_pipeline import pricing_for, report_on
    from inspector.config.server_settings import for_log
    from inspector.config.settings import Settings
    from inspector.logs.errors import redacting
    from inspector.logs.files.paths import expand
    from inspector.prompts.encoder import Encoder
    from inspector.report import either

    gates, work = gating.Gates.take(given), replaying.Work.take(given)
    settings = Settings(**given)
    if max_tokens != 1 and not use_engine:
        raise click.UsageError("--max-tokens needs --engine: a replay runs no model.")
    if use_engine:
        settings.check_for_engine("Leave out --engine to replay others.")
        require_torch("Or leave out --engine: a replay needs no model.")
    if use_engine and (replicas, router) != (1, None):
        raise click.UsageError("The engine is one replica. Leave out --engine to replay several.")
    if redact and write_fixed:
        raise click.UsageError("--write-fixed writes prompts, which --redact leaves out. Pass one.")
    written = {"--per-request": per_request, "--html": html, "--write-fixed": write_fixed}
    read = [str(listed.file) for listed in expand(files)] if any(written.values()) else []
    outputs.check_outputs(written, (*read, gates.baseline, settings.chat_template, settings.cache_rules))
    earlier = gates.load_baseline()

    analysis: AnyAnalysis
    with work.resources(needs_text=everything or bool(write_fixed)) as resources, redacting(redact):
        progress = resources.progress
        log = settings.store(files, resources.workers, progress)
        log = log.in_memory() if use_engine else log
        progress("Loading the tokenizer")
        settings = settings if use_engine else for_log(settings, log)
        encoder = Encoder(settings.text(), log, use_server_ids=not use_engine)
        if use_engine:
            from inspector.analysis.engine_run import measure
            from inspector.analysis.summing_up import summed_up

            log.check_has_prompts("Leave out --engine for a report from its usage.")
            measured = measure(
                log,
                encoder,
                settings.engine_config(log),
                max_tokens,
                pricing_for(settings, log, is_hosted=False),
                progress,
            )
            analysis = summed_up(measured, settings.group_by)
        else:
            analysis = report_on(settings, log, encoder, replicas, router, resources)

    if write_fixed and isinstance(analysis, UsageAnalysis):
        raise UserError(f"{analysis.why}, so no fix is replayed. Leave out --write-fixed.")
    shown = either.disclosure(analysis, encoder, redact)
    gated = gates != gating.Gates()
    summary = either.summary(analysis, shown) if as_json or gated else {}
    writes: tuple[tuple[str | None, Callable[[str], None]], ...] = (
        (write_fixed, lambda name: _write_fixed(name, analysis)),
        (per_request, lambda name: outputs.write_json_lines(name, either.per_request(analysis, shown))),
        (html, lambda name: outputs.write(name, [either.page(analysis, shown)])),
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
        click.echo(json.dumps(summary, indent=2))
    else:
        either.print_report(replaying.console(), analysis, shown, everything=everything)

    replaying.warn(analysis.warnings)
    if failures:
        raise UserError(" ".join(failures))
    _finish(analysis, shown, strict or gated, listed=not as_json and sys.stdout.isatty())
    if gated:
        gates.check(summary, earlier)


def _write_fixed(name: str, analysis: "AnyAnalysis") -> None:
    from msgspec import to_builtins

    from inspector.analysis.result import Analysis
    from inspector.logs.formats.content import MEDIA
    from inspector.logs.server_facts import SERVER
    from inspector.logs.writer import record
    from inspector.predict.hosted.writer import record as hosted_record
    from inspector.runtime.wording import count

    assert isinstance(analysis, Analysis)
    requests = [analysis.prompts.fixed.get(one.index, one.prompt.request) for one in analysis.reports.values()]
    calls = analysis.hosted.calls if analysis.hosted else {}
    records = (hosted_record(r, calls[r.index].rules.provider) if calls else record(r) for r in requests)
    if analysis.log.server:
        records = (
            one | {SERVER: to_builtins(analysis.log.server)} if not at else one for at, one in enumerate(records)
        )
    outputs.write(name, (json.dumps(one, ensure_ascii=False) + "\n" for one in records), private=True)
    unused = analysis.num_skipped + len(analysis.log.promptless)
    left_out = f" It lacks {count(unused, 'record')} that could not be replayed." if unused else ""
    if any(MEDIA in request.caveats for request in requests):
        left_out += " Its images, audio and files are stand-ins: put your own back before you send it."
    click.echo(
        f"Wrote {count(len(requests), 'request')}, {len(analysis.prompts.fixed):,} of them fixed.{left_out}", err=True
    )


def _finish(analysis: "AnyAnalysis", shown: "Disclosure", strict: bool, listed: bool) -> None:
    """`listed` is whether the user has just seen the skipped records."""
    from msgspec.structs import replace

    from inspector.analysis.result import Analysis
    from inspector.logs.notes import skipped_text
    from inspector.report import either

    if isinstance(analysis, Analysis) and analysis.failure:
        raise UserError(analysis.failure)
    if skipped := either.skipped(analysis):
        text = skipped_text(
            [replace(skipped[0], reason=shown.reason(skipped[0]))], len(skipped) + analysis.log.unlisted
        )
        if strict:
            raise UserError(f"--strict, or a gate, allows no bad record. {text}")
        replaying.warn([] if listed else [text])
