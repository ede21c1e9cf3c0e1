"""`prefix-inspect proxy`."""

from typing import Any

import click

from engine.errors import UserError
from inspector.cli import options, reporting, screen, streams
from inspector.config.settings import CACHE, MODEL, OF_LLAMA, OF_OFFLOAD, OF_VLLM, Settings, under

# How long to go on inspecting what was logged, once told to stop.
_LAST_SECONDS = 5


@click.command(cls=options.Command, short_help="Watch and log the requests to a server or a hosted API.")
@click.option("--upstream", required=True, metavar="URL", help="The server or API to pass requests to.")
@options.address(8080)
@options.log_options
@screen.headless_option
@screen.record_option
@options.metrics_port
@screen.theme_option
@options.settings(
    *under(MODEL, CACHE, OF_VLLM, OF_OFFLOAD, OF_LLAMA, but=("device", "dtype", "step_ms")),
    default_pool="the server's, or 100,000",
)
def proxy(
    upstream: str,
    log: str | None,
    keep_field: tuple[str, ...],
    headless: bool,
    host: str,
    port: int,
    record: str | None,
    metrics_port: int | None,
    theme: str,
    **given: Any,
) -> None:
    """Pass requests to a server or a hosted API, show what each should hit, and log them.

    It asks the server for its model and cache, and keeps them in the log. Replies tell a hosted API. Options go
    before both. A log that exists is continued, and SIGHUP reopens it.

    \b
    Examples:
      prefix-inspect proxy --upstream http://127.0.0.1:8000 --log prompts.jsonl
      prefix-inspect proxy --upstream https://api.anthropic.com --log prompts.jsonl --headless
    """
    import shlex
    import time
    from contextlib import ExitStack, closing
    from pathlib import Path

    from inspector.cli.call_lines import CallLines
    from inspector.config.choice import choose_setup
    from inspector.config.inputs import text_options, with_facts
    from inspector.logs.log import Log
    from inspector.prompts.encoder import Encoder
    from inspector.runtime import hangup, private_file
    from inspector.runtime.listening import listen
    from inspector.runtime.wording import count
    from inspector.sources.monitor import Monitor
    from inspector.sources.proxy.credentials import CredentialFilter
    from inspector.sources.proxy.inspection import Inspection
    from inspector.sources.proxy.log_file import LogFile, digest_key
    from inspector.sources.proxy.relay import Relay
    from inspector.sources.proxy.routes import Route
    from inspector.sources.proxy.upstream import Upstream

    typed = Settings(**given)
    _check(upstream, port)
    if not headless:
        screen.need_terminal(instead="pass --headless")
    private_file.check_new(record)
    if log and record and Path(log).expanduser().absolute() == Path(record).expanduser().absolute():
        raise UserError(f"{log} is named twice. Choose another name.")
    # Before the model's files are read, so that an early client waits, and is not refused.
    listener, url = listen(host, port)
    with ExitStack() as stack:
        stack.enter_context(listener)
        credentials = CredentialFilter(keep_field, digest_key(log) if log else None)
        server = Upstream(upstream, credentials)
        settings = with_facts(typed, server.answers.facts)[0]
        # A mistake in the options shows before any file is made.
        choose_setup(settings, Log([], []))
        monitor = Monitor(Encoder(text_options(settings)), decodes=True, settings=settings)
        stack.enter_context(screen.exporting(monitor, host, metrics_port))
        file = stack.enter_context(closing(LogFile(log, monitor.warn))) if log else None
        stack.enter_context(screen.recording(monitor, record))
        write, first_index = (file.write, file.next_index) if file else (None, 0)
        relay = stack.enter_context(
            Relay([Route(listener.detach(), upstream)], write, credentials, server, first_index)
        )
        feed = stack.enter_context(closing(Inspection(monitor, relay, server, url, typed)))
        if file:
            stack.enter_context(hangup.handled_by(file.reopen))
        lines = CallLines(feed.live)

        def print_ended() -> None:
            for line in lines.take() if headless else ():
                # A reader that has gone is no reason to stop passing requests.
                try:
                    click.echo(line)
                except BrokenPipeError:
                    streams.discard_output()

        if headless:
            click.echo(f"Passing {url} to {server.name}. Ctrl-C stops.")
            screen.run_without(monitor, lambda: not relay.running, print_ended)
        else:
            screen.run(monitor, theme)
        failed = not relay.running
        with screen.uninterrupted():
            relay.stop()
        deadline = time.monotonic() + _LAST_SECONDS
        while (monitor.pump() or relay.steps) and time.monotonic() < deadline:
            print_ended()
    reporting.warn([*monitor.take_warnings(), *feed.shortfalls()])
    if left := sum(step.ends for step in relay.steps):
        reporting.warn([f"Stopped before inspecting the last {count(left, 'request')}. Only --log has them."])
    if log:
        command = shlex.join(["prefix-inspect", "analyze", log, *typed.as_options()])
        click.echo(f"Logged {count(relay.logged, 'request')}. Next: {command}", err=True)
    if failed:
        raise UserError("The process that passes requests ended by itself.")


def _check(upstream: str, own_port: int) -> None:
    from urllib.parse import urlsplit

    from inspector.sources.attach.address import is_loopback
    from inspector.sources.attach.discovery import server_root

    server_root(upstream)
    parts = urlsplit(upstream)
    if parts.query or parts.fragment or not upstream.isascii() or not upstream.isprintable():
        raise UserError("--upstream takes a plain address, such as http://HOST:PORT/v1. Clients add their own query.")
    if parts.port == own_port and is_loopback(parts.hostname or ""):
        raise UserError("--upstream is this proxy's own address. Pass another --port.")
