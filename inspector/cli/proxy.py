"""`prefix-inspect proxy`."""

from typing import Any

import click

from engine.errors import UserError
from inspector.cli import options, reporting, screen
from inspector.config.settings import CACHE, MODEL, OF_LLAMA, OF_VLLM, Settings, under

# How long to go on inspecting what was logged, once told to stop.
_LAST_SECONDS = 5
_UNASKED = "The upstream does not answer yet, so its model and cache are unknown. Start it first, or pass its options."


@click.command(cls=options.Command, short_help="Watch and log the requests to a server or a hosted API.")
@click.option("--upstream", required=True, metavar="URL", help="The server or API to pass requests to.")
@options.address(8080)
@options.log_options
@screen.headless_option
@screen.record_option
@options.metrics_port
@screen.theme_option
@options.settings(
    *under(MODEL, CACHE, OF_VLLM, OF_LLAMA, but=("device", "dtype", "step_ms")), default_pool="the server's, or 100,000"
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
    before both.

    \b
    Examples:
      prefix-inspect proxy --upstream http://127.0.0.1:8000 --log prompts.jsonl
      prefix-inspect proxy --upstream https://api.anthropic.com --log prompts.jsonl --headless
    """
    import shlex
    import time
    from contextlib import ExitStack, suppress

    from engine.cache.kinds import LLAMA_CPP
    from inspector.cli.call_lines import CallLines
    from inspector.config.choice import choose_setup
    from inspector.config.inputs import text_options, with_facts
    from inspector.logs.log import Log
    from inspector.prompts.encoder import Encoder
    from inspector.runtime import private_file
    from inspector.runtime.listening import listen
    from inspector.runtime.wording import count
    from inspector.sources.asking import Answers, ask
    from inspector.sources.monitor import Monitor
    from inspector.sources.proxy.credentials import CredentialFilter
    from inspector.sources.proxy.inspection import Inspection
    from inspector.sources.proxy.relay import Relay
    from inspector.sources.proxy.routes import Route

    typed = Settings(**given)
    _check(upstream, port)
    if not headless:
        screen.need_terminal(instead="pass --headless")
    private_file.check_new(log, record)
    # Before the model's files are read, so that an early client waits, and is not refused.
    listener, url = listen(host, port)
    with ExitStack() as stack:
        stack.enter_context(listener)
        try:
            answers = ask(upstream)
        except UserError:
            answers = Answers(None, [], {_UNASKED: ("model", "cache", "block_size", "num_blocks")})
        settings, doubts = with_facts(typed, answers.facts)
        # A mistake in the options shows before any file is made.
        choose_setup(settings, Log([], []))
        monitor = Monitor(Encoder(text_options(settings)), decodes=True, settings=settings)
        stack.enter_context(screen.exporting(monitor, host, metrics_port))
        stack.enter_context(screen.recording(monitor, record))
        file = private_file.create(log) if log else None
        if file:
            stack.callback(private_file.close, file)
        credentials = CredentialFilter(keep_field)
        relay = stack.enter_context(Relay([Route(listener.detach(), upstream)], file, answers.facts, credentials))
        upstream_name = credentials.server_url(upstream)
        feed = Inspection(monitor, relay, upstream_name, url)
        if answers.facts and answers.facts.cache != LLAMA_CPP.name:
            stack.callback(feed.follow(upstream).close)
        for text in (*answers.doubts_for(typed.given), *doubts):
            monitor.warn(text)

        lines = CallLines(feed.live)

        def print_ended() -> None:
            for line in lines.take() if headless else ():
                # A reader that has gone is no reason to stop passing requests.
                with suppress(BrokenPipeError):
                    click.echo(line)

        if headless:
            click.echo(f"Passing {url} to {upstream_name}. Ctrl-C stops.")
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
    if left := sum(ends for _, ends in relay.steps):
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
