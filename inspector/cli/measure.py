"""`prefix-inspect measure`."""

import json
import math
import sys
from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, options, replaying


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@click.option("--upstream", required=True, metavar="URL", help="The server to send the requests to.")
@click.option("--api-key", metavar="KEY", envvar="PREFIX_INSPECT_UPSTREAM_KEY", show_envvar=True, help="Its key.")
@options.count_option("--limit", "Send only the log's first so many requests.")
@click.option("--yes", "-y", is_flag=True, help="Send without asking.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@options.shared(default_pool="the server's", runs_model=False)
@options.server(steps=False)
def measure(
    files: tuple[str, ...],
    upstream: str,
    api_key: str | None,
    limit: int | None,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Send a log and then its fixed copy to a real server, and show what the fix gains there.

    Each starts cold, by a fresh salt or prefix. No cache is cleared, but these requests can evict others.

    \b
    Example:
      prefix-inspect measure prompts.jsonl --upstream http://127.0.0.1:8000 --limit 200
    """
    from io import BytesIO

    from msgspec.structs import replace

    from engine.cache.kinds import LLAMA_CPP
    from inspector.analysis import measure as on_server
    from inspector.analysis.resources import Resources
    from inspector.cli.progress import progress_line
    from inspector.config.server_choice import predict
    from inspector.config.server_settings import with_facts
    from inspector.config.settings import Settings
    from inspector.logs.formats.content import MEDIA
    from inspector.logs.writer import line
    from inspector.prompts.encoder import Encoder
    from inspector.report import measurement
    from inspector.runtime.wording import count
    from inspector.sources.asking import ask
    from inspector.sources.attach.discovery import server_root

    answers, root = ask(upstream), server_root(upstream)
    settings, warnings = with_facts(Settings(**given), answers.facts)
    has_blocks = answers.facts is not None and answers.facts.cache != LLAMA_CPP.name
    target = on_server.Target(root, answers.names, has_blocks, api_key)
    with progress_line() as progress:
        progress("Reading the log")
        log = settings.read(files)
        log.check_has_prompts("There is nothing to send.")
        if log.trace_block_size:
            raise UserError("A hash trace has no text or ids to send. Pass a log of prompts.")
        log = replace(log, requests=log.requests[:limit])
        found = predict(settings, log, Encoder(settings.text(), log), 1, None, resources=Resources(progress=progress))
    longest = (answers.context or math.inf) - on_server.SPARE_TOKENS
    too_long = {index for index, report in found.reports.items() if report.prompt_tokens > longest}
    if too_long:
        context = f"the server's context of {answers.context:,} tokens"
        if len(too_long) == len(found.reports):
            raise UserError(f"Nothing was sent: no prompt fits {context}.")
        warnings.append(f"{count(len(too_long), 'request')} will not be sent, for want of room in {context}.")
        log = replace(log, requests=[request for request in log.requests if request.index not in too_long])
        found = predict(settings, log, Encoder(settings.text(), log), 1, None)
    logged = [request for request in log.requests if request.index in found.reports]
    runs = {"before": logged}
    if fixed := found.prompts.fixed:
        runs["after"] = [fixed.get(request.index, request) for request in logged]
    warnings += answers.doubts_for(Settings(**given).given) + [
        "Images, audio and files are sent as text that stands in for them."
    ] * any(MEDIA in request.caveats for request in logged)
    warnings += [f"{count(found.num_skipped, 'record')} will not be sent. `analyze` says why."] * bool(found.skipped)
    replaying.warn([*warnings, *found.warnings])
    tokens = found.prompt_tokens + (
        found.prompts.after_fixes.prompt_tokens if fixed and found.prompts.after_fixes else 0
    )
    plan = f"This sends {count(len(logged) * len(runs), 'request')} of about {tokens:,} tokens in all to {root}."
    click.echo(f"{plan} Each asks for one token.", err=True)
    if not yes:
        if not sys.stdin.isatty():
            raise UserError("Nothing was sent, as there is no terminal to ask on. Pass --yes.")
        # Click's own way to abort exits with 1, which is a failed gate's code.
        try:
            click.confirm("Send them?", abort=True, err=True)
        except click.Abort:
            raise UserError("Nothing was sent.") from None

    result: dict[str, Any] = {
        "schema": 1,
        "upstream": root,
        "cold_by": "salt" if has_blocks else "prefix",
        "after": None,
    }
    as_sent = replace(settings, format=None, field=None, tenant_field=None)
    for name, requests in runs.items():
        with progress_line() as progress:
            records = on_server.exchanges(on_server.cold_bodies(requests, target), target, progress)
            sent = as_sent.read([BytesIO(b"".join(map(line, records)))])
            run = predict(as_sent, sent, Encoder(as_sent.text(), sent), 1, None, resources=Resources(progress=progress))
        result[name] = measurement.side(run) | {"estimated": run.estimated}
    result["fixes"] = [finding.cause.title for finding in found.prompts.findings if fixed and finding.cause.fixes]
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        measurement.print_measurement(replaying.console(), result)
