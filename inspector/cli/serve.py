"""`prefix-inspect serve`."""

from typing import Any

import click

from engine.optional import require_torch
from inspector.cli import completion, options, reporting
from inspector.config.settings import CACHE, MODEL, Settings, under

_DEFAULT_TOKENS = 16_384


@click.command(cls=options.Command, short_help="Serve the embedded engine as an OpenAI-compatible API.")
@options.address(8000)
@click.option("--events", metavar="ENDPOINT", help="Where to publish block events.  [default: a private ipc socket]")
@click.option("--api-key", "keys", multiple=True, metavar="TENANT=KEY", help="A key, and the tenant that it decides.")
@click.option(
    "--api-key-file",
    metavar="FILE",
    shell_complete=completion.files,
    help="The same, one on each line, out of sight of `ps`.",
)
@click.option("--alias", "aliases", multiple=True, metavar="NAME", help="Another model name to answer to; * for any.")
@options.count_option("--max-queue", "The most requests at a time; more get 429.  [default: 256]", 256)
@options.settings(
    *under(MODEL, CACHE, but=("cache", "cache_rules", "prices")),
    default_pool=f"{_DEFAULT_TOKENS:,} tokens, if memory allows",
)
@options.attention
def serve(
    host: str,
    port: int,
    events: str | None,
    keys: tuple[str, ...],
    api_key_file: str | None,
    aliases: tuple[str, ...],
    max_queue: int,
    attention: str,
    **given: Any,
) -> None:
    """Serve the embedded engine as an OpenAI-compatible API, to watch with `attach`.

    \b
    Examples:
      prefix-inspect serve
      prefix-inspect serve --port 9000 --alias gpt-4o --api-key acme=SECRET
    """
    import asyncio
    import shlex

    from msgspec.structs import replace

    from engine import events as ev
    from engine.cache.keys import blocks_for
    from engine.commands import Start
    from engine.process import ipc
    from engine.process.parent import EngineProcess
    from inspector.cli.progress import progress_line
    from inspector.config.inputs import engine_config, text_options
    from inspector.prompts.encoder import Encoder
    from inspector.runtime.listening import listen
    from inspector.runtime.wording import WHOLE_WINDOWS, count, loading_text, visible
    from inspector.server import running
    from inspector.server.app import Offer
    from inspector.server.tenants import read_keys
    from inspector.sources.attach.address import is_loopback, zmq_endpoint

    require_torch()
    settings, tenants = Settings(**given), read_keys(keys, api_key_file)
    config = engine_config(
        settings,
        None,
        attention=attention,
        spare_a_core=True,
        events=events and zmq_endpoint(events).replace("//localhost:", "//127.0.0.1:"),
    )
    if config.fit_memory:
        config = replace(config, num_blocks=blocks_for(_DEFAULT_TOKENS, config.block_size))
    ipc.check_unused(config.events or "")
    listener, url = listen(host, port)
    if not is_loopback(host) and not tenants:
        reporting.warn([f"Anyone who can reach {url} can use it. Pass --api-key, or leave out --host."])
    if config.events and config.events.startswith("tcp://") and not is_loopback(config.events[6:].rpartition(":")[0]):
        reporting.warn([f"Anyone who can reach {config.events} can read every prompt. Prefer ipc:// or 127.0.0.1."])
    with listener, EngineProcess() as process, progress_line() as progress:
        encoder = Encoder(replace(text_options(settings), model=config.model))
        encoder.remembers = encoder.decodes_ids = False
        endpoint = config.events or process.endpoint

        def announce(news: ev.Loading | ev.Ready | str) -> None:
            if isinstance(news, ev.Loading):
                progress(loading_text(news))
            elif isinstance(news, str):
                reporting.warn([news])
            else:
                progress("")
                reporting.warn([WHOLE_WINDOWS] if news.has_windows else [])
                where = endpoint.replace("//*:", "//127.0.0.1:")
                pool = count(news.num_blocks, "block")
                click.echo(f"Serving {visible(news.model)} at {url}/v1, on {news.device}, with {pool}.")
                click.echo(
                    f"Watch it: {shlex.join(['prefix-inspect', 'attach', where, '--model', encoder.tokenizer.name])}"
                )

        progress("Fetching the tokenizer")
        encoder.load()
        process.send(Start(config))
        offer = Offer([config.model, *aliases], tenants, endpoint)
        asyncio.run(running.run(process, encoder, offer, listener, max_queue, announce))
