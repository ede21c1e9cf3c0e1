"""`prefix-inspect compare`."""

from typing import Any

import click

from inspector.cli import completion, options, outputs, reporting
from inspector.config.settings import OUTPUT, Settings


@click.command(cls=options.Command, short_help="Set two logs side by side: tokens, cost and findings.")
@click.argument("before", shell_complete=completion.logs)
@click.argument("after", shell_complete=completion.logs)
@reporting.settings_options
@options.as_json("Print the comparison as JSON.")
@options.file_option(OUTPUT, "--html", "OUT.html", "Write the comparison as one self-contained page.")
@reporting.output_options
@reporting.work_options
def compare(
    before: str,
    after: str,
    redact: bool,
    everything: bool,
    as_json: bool,
    html: str | None,
    jobs: int | None,
    cluster: str | None,
    in_memory: bool,
    **given: Any,
) -> None:
    """Set two logs side by side: the tokens computed and the cost for each request, and the findings that came or went.

    Each is replayed from a cold cache, and may be a folder or a pattern.

    \b
    Example:
      prefix-inspect compare before.jsonl after.jsonl
    """
    from inspector.analysis.run import analyze, check_for_replay
    from inspector.config.choice import choose_cache, drop_one_sided_usage
    from inspector.config.inputs import read_log
    from inspector.logs.files.paths import expand
    from inspector.report.comparison import compared, comparison_sections, proof
    from inspector.report.redactor import Redactor
    from inspector.report.summary import summarize
    from inspector.runtime.wording import count

    check_for_replay(settings := Settings(**given, redact=redact))
    read = [str(listed.file) for listed in expand([before, after])] if html else []
    outputs.check_outputs({"--html": html}, (*read, settings.chat_template, settings.cache_rules))
    with reporting.working(jobs, cluster, in_memory) as budget:
        logs = [read_log([file], settings, budget.workers, budget.progress) for file in (before, after)]
        analyses = (analyze(choose_cache(settings, log), budget) for log in drop_one_sided_usage(logs, settings))
        old, new = (summarize(analysis, Redactor(analysis.encoder, redact)) for analysis in analyses)
    names = ("before", "after") if redact else (before, after)
    for file, summary in zip(names, (old, new), strict=True):
        reporting.warn(f"{file}: {warning}" for warning in summary.warnings)
        if summary.skipped:
            reporting.warn([f"{file}: Skipped {count(summary.skipped_records, 'record')}. `analyze` lists them."])
    result = compared(names, old, new)
    if as_json:
        reporting.print_json(result)
    else:
        reporting.print_report(comparison_sections(result))
    if html:
        from inspector.report.page import page

        outputs.write(html, [page("before and after", [proof(result), *comparison_sections(result)])])
