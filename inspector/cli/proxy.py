"""`prefix-inspect proxy`."""

from typing import TYPE_CHECKING, Any

import click

from engine.errors import UserError
from inspector.cli import completion, options, replaying, screen

if TYPE_CHECKING:
    from inspector.view.prompts import PromptView

_DEFAULT_BLOCKS = 100_000
# How long to go on inspecting what was logged, once told to stop.
_LAST_SECONDS = 5
_UNASKED = "The upstream does not answer yet, so its model and cache are unknown. Start it first, or pass its options."


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="The server to pass requests to.")
@click.option(
    "--log",
    metavar="FILE",
    shell_complete=completion.files,
    help="Write each request and reply to this new file, for `analyze`.",
)
@click.option("--headless", is_flag=True, help="Print a line for each prompt, in place of the dashboard.")
@options.address(8080)
@options.shared(default_pool=f"the server's, or {_DEFAULT_BLOCKS:,}", reads_logs=False, runs_model=False)
@options.server(steps=False)
@screen.record_option
@screen.theme_option
@screen.prices_option
def proxy(
    upstream: str, log: str | None, headless: bool, host: str, port: int, record: str | None, theme: str, **given: Any
) -> None:
    """Pass requests to any OpenAI-compatible server, show what each should hit, and log them.

    It asks the server for its model and cache, and keeps them in the log. Options go before what it says.

    \b
    Examples:
      prefix-inspect proxy --upstream http://127.0.0.1:8000 --log prompts.jsonl
      prefix-inspect proxy --upstream http://127.0.0.1:8000 --log prompts.jsonl --headless
    """
    import shlex
    import time
    from contextlib import ExitStack, suppress

    from engine.cache.kinds import LLAMA_CPP
    from inspector.config.server_choice import choose_server
    from inspector.config.server_settings import with_facts
    from inspector.config.settings import Settings
    from inspector.prompts.encoder import Encoder
    from inspector.runtime import private_file
    from inspector.runtime.listening import listen
    from inspector.runtime.wording import count
    from inspector.sources.asking import Answers, ask
    from inspector.sources.monitor import Monitor
    from inspector.sources.proxy.inspection import Inspection
    from inspector.sources.proxy.relay import Relay
    from inspector.view.attribution import TimeBudget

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
        choice = choose_server(settings, None)
        deployment = choice.deployment
        if not (deployment.cache.num_blocks or deployment.cache.slots):
            deployment = deployment.with_blocks(_DEFAULT_BLOCKS)
        monitor = Monitor(Encoder(settings.text()), decodes=True)
        stack.enter_context(screen.recording(monitor, record))
        file = private_file.create(log) if log else None
        if file:
            stack.callback(private_file.close, file)
        relay = stack.enter_context(Relay(upstream, listener, file, answers.facts))
        feed = Inspection(monitor, relay, upstream, url, deployment)
        if answers.facts and answers.facts.cache != LLAMA_CPP.name:
            stack.callback(feed.follow(upstream).close)
        for text in (*answers.doubts_for(typed.given), *doubts, *(caveat.text for caveat in choice.caveats)):
            monitor.warn(text)

        # A cause is named once a finding bears it out. Replaying the fixes for that gets a tenth of the time.
        budget = TimeBudget(0.1, 2)

        def print_ended() -> None:
            if headless and feed.ended:
                with budget.spending() as allowed:
                    if allowed:
                        feed.watched.confirm_causes()
            while headless and feed.ended:
                if prompt := feed.watched.timeline.live.prompts.get(feed.ended.popleft()):
                    # A reader that has gone is no reason to stop passing requests.
                    with suppress(BrokenPipeError):
                        click.echo(_line(prompt, feed.watched.cause_label(prompt)))

        if headless:
            click.echo(f"Passing {url} to {upstream}. Ctrl-C stops.")
            screen.run_without(monitor, lambda: not relay.running, print_ended)
        else:
            screen.run(monitor, theme)
        failed = not relay.running
        with screen.uninterrupted():
            relay.stop()
        deadline = time.monotonic() + _LAST_SECONDS
        while (monitor.pump() or relay.steps) and time.monotonic() < deadline:
            print_ended()
    replaying.warn([*monitor.take_warnings(), *feed.shortfalls()])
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


def _line(prompt: "PromptView", cause: str) -> str:
    from inspector.runtime.wording import visible
    from inspector.view.prompts import eviction_text

    if prompt.cached_tokens is None:
        return f"#{prompt.id}  {visible(prompt.message)}"
    reported = prompt.reported.cached_tokens if prompt.reported else None
    counts = f"predicted {prompt.cached_tokens:,}, reported {'unknown' if reported is None else f'{reported:,}'}"
    notes = filter(None, (cause, eviction_text(prompt.reported) if prompt.reported else "", visible(prompt.message)))
    return "  ".join([f"#{prompt.id}", f"{prompt.num_tokens:,} tokens", counts, *notes])
