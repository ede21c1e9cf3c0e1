"""`prefix-inspect compare`."""

import json
from typing import Any

import click

from inspector.cli import completion, replaying


@click.command()
@click.argument("before", shell_complete=completion.logs)
@click.argument("after", shell_complete=completion.logs)
@replaying.replay_options
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare(
    before: str,
    after: str,
    replicas: int,
    router: str | None,
    redact: bool,
    everything: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Set two logs side by side: the tokens computed and the cost for each request, and the findings that came or went.

    Each is replayed from a cold cache, and may be a folder or a pattern.

    \b
    Example:
      prefix-inspect compare before.jsonl after.jsonl
    """
    from inspector.config.choose_pipeline import report_on
    from inspector.config.hosted_choice import drop_one_sided_usage
    from inspector.config.server_settings import for_log
    from inspector.config.settings import Settings
    from inspector.logs.errors import redacting
    from inspector.prompts.encoder import Encoder
    from inspector.report import comparison, either
    from inspector.runtime.wording import count

    work = replaying.Work.take(given)
    settings, reports = Settings(**given), []
    with work.resources() as resources, redacting(redact):
        logs = [settings.store([file], resources.workers, resources.progress) for file in (before, after)]
        for log in drop_one_sided_usage(logs, settings.provider):
            own = for_log(settings, log)
            encoder = Encoder(own.text(), log)
            analysis = report_on(own, log, encoder, replicas, router, resources)
            reports.append(either.summary(analysis, either.disclosure(analysis, encoder, redact)))
    for file, report in zip((before, after), reports, strict=True):
        skipped = [f"Skipped {count(report['skipped_records'], 'record')}. `analyze` lists them."] * bool(
            report["skipped"]
        )
        replaying.warn(f"{file}: {warning}" for warning in (*report["warnings"], *skipped))
    result = comparison.compared((before, after), reports[0], reports[1])
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        comparison.print_comparison(replaying.console(), result)
