"""Options that several commands share, and the headings that `--help` lists them under."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from engine.defaults import ATTENTIONS
from inspector.cli import completion
from inspector.config.settings import DEFAULTS, OPTIONS, OUTPUT, flag

F = TypeVar("F", bound=Callable[..., object])
GATES, ENGINE, WORK = "Gates", "Engine", "Long logs"
_COMPLETIONS = {
    "model": completion.folders,
    "device": completion.devices,
    **dict.fromkeys(("tokenizer", "chat_template", "cache_rules"), completion.files),
}


class _Option(click.Option):
    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Under their headings, in the order in which those first come. Options with no heading come last."""
        rows = defaultdict[str, list[tuple[str, str]]](list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows[getattr(parameter, "heading", "Options")].append(row)
        for heading, some in sorted(rows.items(), key=lambda row: row[0] == "Options"):
            with formatter.section(heading):
                formatter.write_dl(some)


def option(heading: str, *names: str, **more: Any) -> Callable[[F], F]:
    return click.option(*names, cls=_Option, heading=heading, **more)


def file_option(heading: str, name: str, metavar: str, help: str) -> Callable[[F], F]:
    return option(heading, name, metavar=metavar, shell_complete=completion.files, help=help)


def count_option(name: str, help: str, default: int | None = None, heading: str = "Options") -> Callable[[F], F]:
    return option(heading, name, type=int, default=default, callback=_positive, metavar="N", help=help)


def combined(options: Iterable[Callable[[Any], Any]]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for one in reversed(list(options)):
            command = one(command)
        return command

    return decorate


def settings(*names: str, default_pool: str = "") -> Callable[[F], F]:
    """Adds these options of `Settings`, which checks their values."""

    def made(name: str) -> Callable[[F], F]:
        known, more = OPTIONS[name], dict[str, Any]()
        if not known.metavar:
            more["is_flag"] = True
        elif known.metavar == "SIZE":
            more["callback"] = _memory
        elif known.choices or known.range:
            more["type"] = click.Choice(known.choices) if known.range is None else type(known.range[1])
        if name in _COMPLETIONS:
            more["shell_complete"] = _COMPLETIONS[name]
        help = f"{known.help}  [default: {default_pool}]" if name == "num_blocks" else known.help
        return option(known.heading, flag(name), metavar=known.metavar, default=DEFAULTS[name], help=help, **more)

    return combined([made(name) for name in OPTIONS if name in names])


def _positive(_: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value is not None and not 0 < value <= 2**31:
        raise click.BadParameter(f"{value} is not between 1 and {2**31}.", param=parameter)
    return value


def _memory(_: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    # vLLM's flag takes bytes. A shorter bare number is more likely GiB with the unit left out.
    if re.fullmatch(r"[0-9]{7,15}", text):
        return int(text)
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(i?)B?|B)", text.strip(), re.IGNORECASE)
    if not found:
        raise click.BadParameter(f"'{text}' is not an amount with a unit, such as 20GiB or 512MB.", param=parameter)
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


attention = option(
    ENGINE,
    "--attention",
    type=click.Choice(ATTENTIONS),
    default=ATTENTIONS[0],
    help="How a decoding batch reads its blocks: from a copy, or in place with a compiled kernel.",
)
per_request = file_option(OUTPUT, "--per-request", "OUT.jsonl", "Write one line for each request.")
log_options = combined(
    (
        file_option(OUTPUT, "--log", "FILE", "Write each request and reply to this file, for `analyze`."),
        option(
            OUTPUT,
            "--keep-field",
            multiple=True,
            metavar="PATH",
            help="Log this field of yours as it is, and not as a digest: metadata.team. Can be repeated.",
        ),
    )
)


def as_json(help: str) -> Callable[[F], F]:
    return option(OUTPUT, "--json", "as_json", is_flag=True, help=help)


host = click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
metrics_port = option(
    OUTPUT,
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Serve counters and findings to Prometheus on this port. 0 takes a free one.",
)


def address(port: int) -> Callable[[F], F]:
    ports, help = click.IntRange(0, 65535), f"0 takes a free one.  [default: {port}]"
    return combined((host, click.option("--port", type=ports, default=port, metavar="N", help=help)))
