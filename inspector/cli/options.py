"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from engine.cache.kinds import CACHE_KINDS, VLLM
from engine.defaults import (
    ATTENTIONS,
    DEFAULT_BLOCK_SIZE,
    DEFAULT_MODEL,
    DTYPES,
    KV_CACHE_DTYPES,
    MAX_NUM_BATCHED_TOKENS,
    MAX_NUM_SEQS,
)
from inspector.cli import completion
from inspector.logs.format_names import TITLES

F = TypeVar("F", bound=Callable[..., object])


def positive(_: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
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


def count_option(name: str, help: str, default: int | None = None) -> Callable[[F], F]:
    return click.option(name, type=int, default=default, callback=positive, metavar="N", help=help)


def shared(default_pool: str, *, reads_logs: bool = True, runs_model: bool = True) -> Callable[[F], F]:
    """Adds the options that `Settings` holds."""
    of_text = (
        click.option(
            "--model",
            metavar="NAME",
            shell_complete=completion.folders,
            help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]",
        ),
        click.option(
            "--tokenizer",
            metavar="NAME",
            shell_complete=completion.files,
            help="A hub name, folder or file, in place of the model's.",
        ),
        click.option(
            "--chat-template",
            metavar="FILE",
            shell_complete=completion.files,
            help="A Jinja template, in place of the model's.",
        ),
    )
    of_logs = (
        click.option(
            "--format", type=click.Choice(TITLES), metavar="NAME", help=f"{', '.join(TITLES)}.  [default: detected]"
        ),
        click.option("--field", metavar="PATH", help="Where the request is in each record, as in event.payload."),
        click.option("--tenant-field", metavar="PATH", help="Partition the cache by this field, as in user."),
    )
    own_size = ", or a hybrid model's or a trace's own" if reads_logs else ""
    of_pool = (
        count_option("--block-size", f"Tokens in a block.  [default: {DEFAULT_BLOCK_SIZE}{own_size}]"),
        count_option("--num-blocks", f"Usable blocks in the cache.  [default: {default_pool}]"),
        click.option(
            "--cache-memory", metavar="SIZE", callback=_memory, help="The cache's size in memory, as in 20GiB."
        ),
    )
    of_model = (
        device,
        click.option("--dtype", type=click.Choice(DTYPES), default="auto", help="The type of the weights and the KV."),
    )

    return combined(*of_text, *of_logs * reads_logs, *of_pool, *of_model * runs_model)


device = click.option(
    "--device",
    default="auto",
    metavar="NAME",
    shell_complete=completion.devices,
    help="auto, cuda, cuda:N, mps or cpu.",
)
attention = click.option(
    "--attention",
    type=click.Choice(ATTENTIONS),
    default=ATTENTIONS[0],
    help="How a decoding batch reads its blocks: from a copy, or in place with a compiled kernel.",
)
per_request = click.option(
    "--per-request", metavar="OUT.jsonl", shell_complete=completion.files, help="Write one line for each request."
)


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def server(*, steps: bool = True, more_caches: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Adds the options that describe a simulated server. `Settings` checks their values."""

    def number(name: str, help: str, metavar: str = "N", kind: type = int) -> Callable[[Any], Any]:
        return click.option(name, type=kind, metavar=metavar, help=help)

    caches = (*CACHE_KINDS, *more_caches)
    default = f"by the log's replies, or {VLLM.name}" if more_caches else VLLM.name
    step = number("--step-ms", "Requests arrive at their timestamps, and each step takes this long.", "MS", float)
    return combined(
        click.option(
            "--cache",
            type=click.Choice(caches),
            metavar="NAME",
            help=f"Whose rules to follow: {', '.join(caches)}.  [default: {default}]",
        ),
        click.option(
            "--kv-groups", metavar="LIST", help="vLLM's groups, as in window:128,full.  [default: the model's]"
        ),
        number("--max-num-seqs", f"As in vLLM.  [default: {MAX_NUM_SEQS}]"),
        number("--max-num-batched-tokens", f"As in vLLM.  [default: {MAX_NUM_BATCHED_TOKENS}]"),
        *[step] * steps,
        click.option(
            "--kv-cache-dtype", type=click.Choice(KV_CACHE_DTYPES), metavar="TYPE", help="As in vLLM, such as fp8."
        ),
        number("--tensor-parallel-size", "As in vLLM. Memory is then counted for one GPU."),
        number("--slots", "llama-server's -np.  [default: 4 that share one buffer]"),
        number("--ctx-size", "llama-server's -c.  [default: no limit]"),
        number("--cache-ram", "As in llama-server: 0 is off, and -1 has no limit.  [default: 8192]", "MIB"),
        number("--cache-reuse", "As in llama-server.  [default: 0]"),
        number("--slot-prompt-similarity", "As in llama-server.  [default: 0.1]", "X", float),
    )


def address(port: int) -> Callable[[F], F]:
    return combined(
        click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=port,
            metavar="N",
            help=f"0 takes a free one.  [default: {port}]",
        ),
    )
