"""`prefix-inspect measure`."""

import math
import sys
from typing import Any

import click

from engine.errors import UserError
from inspector.cli import completion, options, reporting
from inspector.config.settings import CACHE, LOG, MODEL, OF_LLAMA, OF_OFFLOAD, OF_VLLM, Settings, under

_UNUSED = ("device", "dtype", "step_ms", "cache_rules", "prices")


@click.command(cls=options.Command, short_help="Try a log and its fixed copy on a real server.")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", shell_complete=completion.logs)
@click.option("--upstream", required=True, metavar="URL", help="The server to send the requests to.")
@click.option("--api-key", metavar="KEY", envvar="PREFIX_INSPECT_UPSTREAM_KEY", show_envvar=True, help="Its key.")
@options.count_option("--limit", "Send only this many of the log's first requests.")
@click.option("--yes", "-y", is_flag=True, help="Send without asking.")
@options.settings(*under(LOG, MODEL, CACHE, OF_VLLM, OF_OFFLOAD, OF_LLAMA, but=_UNUSED), default_pool="the server's")
@options.as_json("Print the result as JSON.")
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
    import dataclasses
    from io import BytesIO

    from msgspec.structs import replace

    from engine.cache.kinds import LLAMA_CPP
    from inspector.analysis.budget import Budget
    from inspector.analysis.measure import SPARE_TOKENS, Target, cold_calls, exchanges, has_api_shape, takes_salt
    from inspector.analysis.result import Analysis
    from inspector.analysis.run import analyze
    from inspector.cli.progress import progress_line
    from inspector.config.choice import Choice
    from inspector.config.inputs import read_log, text_options, with_facts
    from inspector.config.server_choice import choose_server
    from inspector.logs.formats.content import MEDIA
    from inspector.logs.log import Log
    from inspector.logs.writer import line
    from inspector.patching.fixed_log import Patcher
    from inspector.prompts.encoder import Encoder
    from inspector.report import measurement
    from inspector.runtime.wording import count
    from inspector.sources.asking import ask
    from inspector.sources.attach.discovery import server_root

    if (typed := Settings(**given)).provider:
        raise UserError(f"--cache {typed.provider} is a hosted cache, and `measure` is for a server of your own.")
    answers, root = ask(upstream), server_root(upstream)
    settings, warnings = with_facts(typed, answers.facts)

    def predict(log: Log) -> Analysis:
        """On the upstream's cache, wherever the log was made."""
        deployment, caveats = choose_server(settings, log)
        with progress_line() as progress:
            choice = Choice(log, deployment, Encoder(text_options(settings), log), caveats=caveats)
            return analyze(choice, Budget(progress=progress))

    has_blocks = answers.facts is not None and answers.facts.cache != LLAMA_CPP.name
    log = read_log(files, settings).in_memory()
    log.check_has_prompts("There is nothing to send.")
    if log.trace_block_size:
        raise UserError("A hash trace has no text or ids to send. Pass a log of prompts.")
    patcher = Patcher(log, lambda _: None)
    found = predict(log := replace(log, requests=log.requests[:limit]))
    longest = (answers.context or math.inf) - SPARE_TOKENS
    too_long = {index for index, report in found.history.items() if report.prompt_tokens > longest}
    if too_long:
        context = f"the server's context of {answers.context:,} tokens"
        if len(too_long) == len(found.history):
            raise UserError(f"Nothing was sent: no prompt fits {context}.")
        warnings.append(f"{count(len(too_long), 'request')} will not be sent, for want of room in {context}.")
        log = replace(log, requests=[request for request in log.requests if request.index not in too_long])
        found = predict(log)
    logged = [request for request in log.requests if request.index in found.history]
    runs = {"before": [(request, request) for request in logged]}
    if fixed := found.fixed:
        runs["after"] = [
            (found.history[one.index].request, fixed[one.index]) if one.index in fixed else (one, one) for one in logged
        ]
    records = {index: record for index, record in patcher.logged() if index in found.history and has_api_shape(record)}
    target = Target(root, answers.names, has_blocks and all(map(takes_salt, records.values())), api_key)
    is_own = {index for index, record in records.items() if record.dialect.route}
    warnings += answers.doubts_for(typed.given)
    if any(MEDIA in request.caveats for request in logged if request.index not in is_own):
        warnings.append("Images, audio and files are sent as text that stands in for them.")
    if found.skipped:
        warnings.append(f"{count(found.num_skipped, 'record')} will not be sent. `analyze` says why.")
    reporting.warn([*warnings, *found.warnings])
    after = found.conclusion.after_fixes
    tokens = found.sums.prompt_tokens + (after.prompt_tokens if fixed and after else 0)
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

    result: dict[str, Any] = {"schema": 1, "upstream": root, "cold_by": "salt" if target.takes_salts else "prefix"}
    result["after"], as_sent = None, dataclasses.replace(settings, format=None, field=None, tenant_field=None)
    missing = set[str]()
    for name, requests in runs.items():
        calls = list(cold_calls(requests, records, patcher, target))
        with progress_line() as progress:
            sent = BytesIO(b"".join(map(line, exchanges(calls, target, missing, progress))))
        result[name] = measurement.side(predict(read_log([sent], as_sent).in_memory()))
    reporting.warn(
        f"The server has no {route}, so those were sent as chats, with only their text." for route in missing
    )
    result["fixes"] = [finding.cause.title for finding in found.findings if fixed and finding.cause.fixes]
    if as_json:
        reporting.print_json(result)
    else:
        reporting.print_report(measurement.measurement_sections(result))
