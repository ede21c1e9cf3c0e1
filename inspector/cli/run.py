"""`prefix-inspect run`."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from engine.errors import UserError
from inspector.cli import options, outputs, reporting, results
from inspector.config.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from inspector.sources.proxy.relay import Relay

_NOT_RUNNABLE, _NOT_FOUND = 126, 127
_NO_CALL = (
    "No model call was seen. The command may set a base URL in its code, answer its calls with a mock, or leave them "
    "to a process that does not get its environment, as with Docker, tox or a server that was already running. "
    "In Python, `inspector.capture()` sees calls to any address, and mocked ones too."
)


@click.command(
    cls=options.Command,
    short_help="Run a command, and report on the model calls that it makes.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@options.log_options
@results.report_options
@reporting.output_options
@results.gate_options
@options.settings(*OPTIONS.keys() - {"format", "field", "since", "device", "group_by"}, default_pool="unlimited")
def run(command: tuple[str, ...], log: str | None, keep_field: tuple[str, ...], **given: Any) -> None:
    """Run a command with its model calls passed through the proxy, and then report as `analyze` does.

    The SDKs' base-URL variables point at the proxy, which sends each call where it would have gone. A command that
    fails keeps its exit code. With --json, the command's output goes to standard error.

    \b
    Examples:
      prefix-inspect run -- python agent.py
      prefix-inspect run --fail-on-findings --log calls.jsonl -- npm test
    """
    from inspector.logs.errors import redacting
    from inspector.runtime import private_file

    settings = Settings(**{name: given.pop(name) for name in OPTIONS if name in given}, redact=given["redact"])
    wanted = results.Wanted.of(**given)
    outputs.check_outputs({"--log": log, **wanted.files}, (given["baseline"], *settings.paths))
    private_file.check_new(log)
    in_memory = io.BytesIO()
    file = private_file.create(log) if log else in_memory
    path = Path(log).expanduser().absolute() if log else None
    # Standard output is for the JSON alone.
    code, relay = _through_proxy(command, file, keep_field, 2 if wanted.as_json else None, wanted.redact)
    if path:
        private_file.close(file)
    in_memory.seek(0)
    if relay is None:
        if path:
            path.unlink()
        sys.exit(code)
    try:
        with redacting(wanted.redact, (log, given["baseline"], *wanted.files.values(), *settings.paths)):
            passed = _report(str(path) if path else in_memory, relay, settings, wanted)
    except UserError as error:
        if not code:
            raise
        reporting.warn([f"There is no whole report. {error}"])
        sys.exit(code)
    sys.exit(code or (0 if passed else results.GATE_FAILED))


def _through_proxy(
    command: tuple[str, ...], log: BinaryIO, keep_field: tuple[str, ...], stdout: int | None, redact: bool
) -> "tuple[int, Relay | None]":
    """The command's exit code, and the relay that has stopped. None if the command could not be started."""
    import resource
    from functools import cache

    from inspector.cli import child
    from inspector.runtime.listening import listen
    from inspector.sources.proxy import base_urls
    from inspector.sources.proxy.credentials import CredentialFilter
    from inspector.sources.proxy.relay import Relay
    from inspector.sources.proxy.routes import Route

    urls, warnings = base_urls.destinations(os.environ, Path.cwd())
    reporting.warn(warnings)
    routes, region, limits = [], base_urls.aws_region(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE)

    @cache
    def port_for(upstream: str) -> int:
        listener, _ = listen(base_urls.LOOPBACK, 0)
        port: int = listener.getsockname()[1]
        routes.append(Route(listener.detach(), upstream, region, has_whole_path=True))
        return port

    def write(line: bytes) -> None:
        log.write(line)
        log.flush()

    def show_warnings() -> None:
        # Nothing inspects the calls while they come.
        relay.steps.clear()
        while relay.warnings:
            reporting.warn([relay.warnings.popleft()])

    environment = base_urls.redirected(os.environ, urls, port_for)
    with Relay(routes, write, CredentialFilter(keep_field)) as relay:
        # Listening raised it for the forwarder, and the command is to run with the user's.
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        try:
            code = child.run(command, environment, stdout, show_warnings)
        except OSError as error:
            click.ClickException(
                f"Cannot run {'the command' if redact else repr(command[0])}: {error.strerror}."
            ).show()
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE, None
        if not relay.running:
            relay.miss("The process that passes requests ended by itself.")
    show_warnings()
    return code, relay


def _report(log: str | io.BytesIO, relay: "Relay", settings: Settings, wanted: results.Wanted) -> bool:
    """Whether the gates passed."""
    if not relay.logged and relay.is_complete:
        if wanted.as_json:
            from inspector.report.schema import Summary

            reporting.print_json(Summary(verdict=_NO_CALL))
        if wanted.is_gated:
            results.print_gate(False, [_NO_CALL])
        else:
            reporting.warn([_NO_CALL])
        return not wanted.is_gated
    from inspector.analysis.run import analyze_log

    with reporting.working(None, None, wanted.everything) as budget:
        analysis = analyze_log([log], settings, budget, wanted.baseline_settings)
    passed = results.show(analysis, wanted)
    if wanted.is_gated and not relay.is_complete:
        raise UserError("A gate needs every call, and some were not logged.")
    return passed
