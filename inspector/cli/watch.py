"""`prefix-inspect watch`, which is also what runs when no command is given."""

from typing import TYPE_CHECKING, Any

import click

from engine.errors import UserError
from engine.optional import require_torch
from inspector.cli import completion, options, reporting, screen
from inspector.config.settings import CACHE, LOG, MODEL, OF_LLAMA, OF_OFFLOAD, OF_VLLM, Settings, under

if TYPE_CHECKING:
    from inspector.logs.log import Log

# The least that a pool for the user's own log holds, and the most that one without a model takes by itself.
_LEAST_TOKENS = 4096
_PRODUCTION_BLOCKS = 100_000
_INTERVAL = 1.2
# Without a model, a long log plays faster, so as to end within this.
_PLAY_SECONDS = 120
# Without it a fast device ends each reply before the next prompt comes, and no block is ever seen shared.
_DECODE_SECONDS = 0.11
_IDLE_SECONDS = 0.05


dashboard_options = options.combined(
    (
        click.option("--no-model", is_flag=True, help="Replay the cache alone: no weights, replies or times."),
        click.option(
            "--interval",
            type=click.FloatRange(0, 1e6),
            metavar="SECONDS",
            help=f"The least time between prompts; 0 plays at full speed.  [default: {_INTERVAL}]",
        ),
        options.settings(*under(LOG, MODEL, CACHE, OF_VLLM, OF_OFFLOAD, OF_LLAMA), default_pool="fits the log"),
        options.count_option("--max-tokens", "The longest reply.  [default: 32]", 32, options.ENGINE),
        options.attention,
        screen.record_option,
        screen.theme_option,
    )
)


@click.command(cls=options.Command, short_help="Play or follow a log on the dashboard.")
@click.argument("files", nargs=-1, metavar="[FILE...]", shell_complete=completion.logs)
@click.option("--follow", "-f", is_flag=True, help="Show each call as it is logged, with no model.")
@screen.headless_option
@options.metrics_port
@options.host
@dashboard_options
def watch(
    files: tuple[str, ...],
    follow: bool,
    headless: bool,
    metrics_port: int | None,
    host: str,
    max_tokens: int,
    interval: float | None,
    no_model: bool,
    theme: str,
    record: str | None,
    attention: str,
    **given: Any,
) -> None:
    """Open the dashboard on a real model, and play your log through it.

    A log of a hosted API plays on that provider's cache, with no model. --follow takes a file, a folder or a
    pattern, and agent: follows the sessions of your coding agents.

    \b
    Examples:
      prefix-inspect watch prompts.jsonl
      prefix-inspect watch prompts.jsonl --num-blocks 128 --interval 0
      prefix-inspect watch trace.jsonl --no-model
      prefix-inspect watch agent:
      prefix-inspect watch logs/ --follow --headless
    """
    from contextlib import ExitStack

    from msgspec.structs import replace

    from engine.cache.keys import blocks_for
    from engine.process.parent import EngineProcess
    from inspector.cli.progress import progress_line
    from inspector.config.choice import choose_setup
    from inspector.config.inputs import engine_config, read_log, text_options, with_facts
    from inspector.logs.agents import is_agent
    from inspector.logs.demo_traffic import CAPTIONS, DEMO_POOL_TOKENS, DEMO_PREFIX_TOKENS, demo_traffic
    from inspector.logs.notes import skipped_text
    from inspector.logs.replicas import SERVERS_DIFFER
    from inspector.logs.request import Caveat
    from inspector.predict.blocks.deployment import Deployment
    from inspector.prompts.encoder import Encoder
    from inspector.runtime import private_file
    from inspector.sources.backends import Backend, CacheOnly, Embedded
    from inspector.sources.sender import Sender

    settings = Settings(**given)
    private_file.check_new(record)
    follow = follow or any(map(is_agent, files))
    if metrics_port is not None and not follow:
        raise click.UsageError("--metrics-port needs --follow.")
    if follow or headless:
        _show_calls(files, settings, theme, record, host, metrics_port, follow=follow, headless=headless)
        return
    if not files and (settings.format or settings.field or settings.tenant_field):
        raise click.UsageError("--format, --field and --tenant-field need a log: prefix-inspect watch FILE.")
    with progress_line() as progress:
        progress("Reading the log")
        log = read_log(files, settings).in_memory() if files else demo_traffic()
    as_logged, doubts = with_facts(settings, log.server)
    if len({request.server for request in log.representatives} - {None}) > 1:
        doubts.append(SERVERS_DIFFER)
    setup, log, caveats = choose_setup(as_logged, log)
    if no_model := no_model or not setup.facts.is_own_server:
        # No model of ours can stand in for a provider's cache.
        settings, caveats = as_logged, [*map(Caveat, doubts), *caveats]
    else:
        settings.check_for_engine("Pass --no-model to watch another cache.")
        require_torch("Or pass --no-model, which shows the cache without one.")
    if not setup.facts.unit:
        log = replace(log, requests=list(log.all_requests()), promptless=[])
    screen.need_terminal(input_was_piped="-" in files)
    if interval is None:
        interval = min(_INTERVAL, _PLAY_SECONDS / len(log.requests)) if no_model else _INTERVAL
    decode_seconds = _DECODE_SECONDS if interval else 0.0
    config = engine_config(settings, log, attention=attention, min_decode_seconds=decode_seconds, spare_a_core=True)
    if no_model:
        config = replace(config, block_size=setup.facts.block_size)
    if config.fit_memory:
        num_blocks = blocks_for(_LEAST_TOKENS if files else DEMO_POOL_TOKENS, config.block_size)
        if no_model and isinstance(setup, Deployment):
            num_blocks = max(num_blocks, _rough_tokens(log) // config.block_size if files else 0)
            if (groups := len(setup.cache.groups)) > 1:
                num_blocks = (num_blocks + len(log.requests)) * groups
            num_blocks = min(num_blocks, _PRODUCTION_BLOCKS)
        config = replace(config, num_blocks=num_blocks, fit_memory=bool(files) and setup.facts.is_own_server)
        config = replace(config, demo_prefix=None if files or no_model else DEMO_PREFIX_TOKENS)
    encoder = Encoder(text_options(settings, log), log, use_server_ids=no_model)
    with ExitStack() as stack:
        backend: Backend
        if no_model:
            backend = CacheOnly(config, setup, log.trace_block_size)
        else:
            backend = Embedded(stack.enter_context(EngineProcess()), config)
        sender = Sender(
            backend,
            encoder,
            log,
            max_tokens=max_tokens,
            interval=interval,
            settings=settings,
            captions=None if files else CAPTIONS,
        )
        sender.assume(caveats if no_model else ())
        stack.callback(reporting.warn, [skipped_text(log.skipped, log.num_skipped)] if log.skipped else [])
        stack.enter_context(screen.recording(sender.monitor, record))
        screen.run(sender.monitor, theme, sender)


def _show_calls(
    files: tuple[str, ...],
    settings: Settings,
    theme: str,
    record: str | None,
    host: str,
    metrics_port: int | None,
    *,
    follow: bool,
    headless: bool,
) -> None:
    """At full speed, and with no model."""
    from pathlib import Path

    from inspector.cli.call_lines import CallLines
    from inspector.config.choice import choose_setup
    from inspector.config.inputs import read_log, read_options, since_of, text_options
    from inspector.diagnosis.memory import FOR_A_FILE, FOR_A_STREAM
    from inspector.logs.files.paths import expand
    from inspector.logs.following import Follower
    from inspector.logs.log import Log
    from inspector.logs.notes import skipped_text
    from inspector.logs.samples import SAMPLE, path_of
    from inspector.prompts.encoder import Encoder
    from inspector.sources.log_feed import LogFeed
    from inspector.sources.monitor import Monitor

    if not files:
        raise click.UsageError("--follow and --headless need a log: prefix-inspect watch FILE, or watch agent:.")
    if not headless:
        screen.need_terminal(instead="pass --headless")
    # A mistake in the options shows before any call has come.
    choose_setup(settings, Log([], []))
    memory = FOR_A_STREAM if follow else FOR_A_FILE
    monitor = Monitor(Encoder(text_options(settings)), decodes=False, memory=memory, settings=settings)
    feed = LogFeed(monitor, name := ", ".join(files))
    if follow:
        paths = [str(path_of(file)) if file.startswith(SAMPLE) else file for file in files]
        for path in (Path(str(listed.file)) for listed in expand(paths, may_be_empty=True) if listed.is_named):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise UserError("--follow takes files and folders. Send the pipe's output to a file, and follow that.")
            if not path.exists():
                monitor.warn(f"{path} does not exist yet. Waiting for it.")
        feed.follow(Follower(paths, read_options(settings), since_of(settings)).poll)
    else:
        feed.add(log := read_log(files, settings).in_memory())
        reporting.warn([skipped_text(log.skipped, log.num_skipped)] if log.skipped else [])
    lines = CallLines(feed.live)

    def print_ended() -> None:
        # Calls that came together are judged together, so none is dropped before its line is printed.
        feed.live.watched.timeline.live.keeps_all = feed.is_busy
        for line in () if feed.is_busy else lines.take():
            click.echo(line)

    with screen.exporting(monitor, host, metrics_port), screen.recording(monitor, record):
        if headless:
            if follow:
                click.echo(f"Following {name}. Ctrl-C stops.", err=True)
            screen.run_without(
                monitor, lambda: bool(feed.failure) or not (follow or feed.is_busy), print_ended, _IDLE_SECONDS
            )
        else:
            screen.run(monitor, theme)
    if feed.failure:
        raise feed.failure


def _rough_tokens(log: "Log") -> int:
    """Tokenizing a long log would keep the viewer waiting."""
    return sum(getattr(r.prompt, "num_tokens", None) or len(ascii((r.prompt, r.output))) // 3 for r in log.requests)
