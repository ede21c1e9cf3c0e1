"""`prefix-inspect attach`."""

from typing import TYPE_CHECKING

import click

from inspector.cli import options, screen
from inspector.config.settings import OUTPUT, Settings

if TYPE_CHECKING:
    from inspector.sources.attach.address import Address
    from inspector.sources.monitor import Monitor

_DURATION = 5.0
# How long to go on after --duration, for what had arrived by then.
_DRAIN_SECONDS = 10.0


@click.command(cls=options.Command, short_help="Watch a running vLLM or SGLang through its KV events.")
@click.argument("endpoints", nargs=-1, required=True, metavar="ENDPOINT...")
@click.option("--bind", is_flag=True, help="Listen there, for a server that connects to us.")
@click.option("--replay", multiple=True, metavar="ENDPOINT", help="Its replay socket. One for each endpoint.")
@click.option("--server", multiple=True, metavar="URL", help="Its HTTP address, for metrics. One for each endpoint.")
@click.option("--model", metavar="NAME", help="To show the blocks' text.  [default: the server's]")
@click.option("--tokenizer", metavar="NAME", help="Its tokenizer, if that is not the model's own.")
@options.count_option("--num-blocks", "Its cache's usable blocks.  [default: from its metrics, or unknown]")
@options.as_json("Listen without a screen, and print the state.")
@click.option("--duration", type=click.FloatRange(0), metavar="SECONDS", help=f"For --json.  [default: {_DURATION:g}]")
@options.option(OUTPUT, "--headless", is_flag=True, help="With no screen, serve --metrics-port until Ctrl-C.")
@screen.record_option
@options.metrics_port
@options.host
@screen.theme_option
@options.settings("prices")
def attach(
    endpoints: tuple[str, ...],
    bind: bool,
    replay: tuple[str, ...],
    server: tuple[str, ...],
    model: str | None,
    tokenizer: str | None,
    num_blocks: int | None,
    as_json: bool,
    duration: float | None,
    headless: bool,
    record: str | None,
    metrics_port: int | None,
    host: str,
    theme: str,
    prices: str | None,
) -> None:
    """Open the dashboard on running servers: vLLM, SGLang or `serve`.

    An ENDPOINT is a server's HTTP address, or the tcp:// or ipc:// endpoint of its events.

    \b
    Examples:
      prefix-inspect attach http://127.0.0.1:8000 --model Qwen/Qwen3-8B
      prefix-inspect attach tcp://127.0.0.1:5557 --bind --replay tcp://127.0.0.1:5567
      prefix-inspect attach ipc:///tmp/kv0 ipc:///tmp/kv1 --json --duration 60
    """
    import time

    import zmq

    from engine.process import ipc
    from inspector.cli.progress import progress_line
    from inspector.prompts.encoder import Encoder, TextOptions
    from inspector.sources.attach.endpoint import Endpoint
    from inspector.sources.attach.polling import Polling
    from inspector.sources.monitor import Monitor

    if duration is not None and not as_json:
        raise click.UsageError("--duration needs --json.")
    if headless and metrics_port is None and not (record or as_json):
        raise click.UsageError("--headless needs --metrics-port or --record. For the state, pass --json.")
    if not (as_json or headless):
        screen.need_terminal(instead="pass --json --duration SECONDS")
    addresses = _addresses(endpoints, bind, replay, server, num_blocks or 0)
    model = tokenizer or model or next(filter(None, map(_model_of, addresses)), None)
    monitor = Monitor(Encoder(TextOptions(model)), decodes=model is not None, settings=Settings(prices=prices))
    # With no screen to keep quick, each chain is compared however long that takes.
    monitor.compares_all = as_json or headless
    context = zmq.Context()
    try:
        feeds = [Endpoint(monitor, context, address) for address in addresses]
        for url in dict.fromkeys(filter(None, (address.server for address in addresses))):
            Polling(monitor, url, [feed for feed in feeds if feed.address.server == url])
        if model:
            with progress_line() as progress:
                progress("Fetching the tokenizer")
                monitor.encoder.load()
        with screen.exporting(monitor, host, metrics_port), screen.recording(monitor, record):
            if headless and not as_json:
                _listen(monitor)
                return
            if not as_json:
                screen.run(monitor, theme)
                return
            end = time.monotonic() + (_DURATION if duration is None else duration)
            screen.run_without(
                monitor, lambda: (late := time.monotonic() - end) > 0 and (late > _DRAIN_SECONDS or not monitor.pump())
            )
            for feed in feeds:
                feed.lose_patience()
                if time.monotonic() - end > _DRAIN_SECONDS:
                    feed.stream.lose("Events came faster than we could take them in.")
            screen.print_troubles(monitor)
            screen.print_summary(monitor)
    finally:
        context.destroy(linger=0)
        for address in addresses:
            ipc.remove_if_unused(address.endpoint if address.bind else None)


def _listen(monitor: "Monitor") -> None:
    """Tells of each feed's trouble as it begins."""
    troubles: list[str | None] = []

    def print_new_troubles() -> None:
        if (now := [feed.trouble() for feed in monitor.feeds]) != troubles:
            troubles[:] = now
            screen.print_troubles(monitor)

    screen.run_without(monitor, lambda: False, print_new_troubles)


def _model_of(address: "Address") -> str | None:
    """The one that its server names, if we can load that. The view works without."""
    from engine.errors import UserError
    from engine.text.store import load_tokenizer
    from inspector.sources.asking import ask

    if address.model or not address.server:
        return address.model
    try:
        facts = ask(address.server).facts
        return facts.model if facts and facts.model and load_tokenizer(facts.model) else None
    except UserError:
        return None


def _addresses(
    endpoints: tuple[str, ...], bind: bool, replays: tuple[str, ...], servers: tuple[str, ...], num_blocks: int
) -> "list[Address]":
    from msgspec.structs import replace

    from inspector.sources.attach.address import Address, zmq_endpoint
    from inspector.sources.attach.discovery import discover, server_root, with_metrics
    from inspector.sources.attach.metrics import Metrics
    from inspector.view.validation import MOST_BLOCKS

    urls = [given for given in endpoints if given.startswith(("http://", "https://"))]
    plain = [zmq_endpoint(given) for given in endpoints if given not in urls]
    for option, values in (("--replay", replays), ("--server", servers)):
        if values and not plain:
            raise click.UsageError(
                f"Leave out {option}: a server's HTTP address already gives its metrics and sockets."
            )
        if len(values) not in (0, len(plain)):
            raise click.UsageError(f"Pass {option} once for each tcp:// or ipc:// endpoint, in the same order.")
    if num_blocks > MOST_BLOCKS:
        raise click.UsageError(f"--num-blocks can be at most {MOST_BLOCKS:,}.")
    found = [replace(a, num_blocks=num_blocks or a.num_blocks) for url in urls for a in discover(url, may_bind=bind)]
    for at, endpoint in enumerate(plain):
        found.append(Address(endpoint, bind, zmq_endpoint(replays[at]) if replays else None, num_blocks=num_blocks))
        if servers:
            # One server named for several endpoints has a rank for each.
            rank = servers[:at].count(servers[at]) if servers.count(servers[at]) > 1 else None
            root = server_root(servers[at])
            found[-1] = with_metrics(replace(found[-1], rank=rank), root, Metrics.of(root))
    if len({address.endpoint for address in found}) < len(found):
        raise click.UsageError("One endpoint is given twice, and its blocks would count twice.")
    return found
