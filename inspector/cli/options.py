"""Options that several commands share, and what they turn into."""

import gc
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import click

from engine.config import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, DTYPES, EngineConfig
from engine.errors import UserError
from inspector.logs.format_names import TITLES

if TYPE_CHECKING:
    from inspector.logs.encoder import TextOptions
    from inspector.logs.request import Log

F = TypeVar("F", bound=Callable[..., object])


def positive(_: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
    if value is not None and not 0 < value <= 2**31:
        raise click.BadParameter(f"{value} is not between 1 and {2**31}.", param=parameter)
    return value


def _memory(_: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(i?)B?|B)", text.strip(), re.IGNORECASE)
    if not found:
        raise click.BadParameter(f"'{text}' is not an amount with a unit, such as 20GiB or 512MB.", param=parameter)
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def count_option(name: str, help: str, default: int | None = None) -> Callable[[F], F]:
    return click.option(name, type=int, default=default, callback=positive, metavar="N", help=help)


def shared(default_pool: str, *, reads_logs: bool = True, runs_model: bool = True) -> Callable[[F], F]:
    """Adds the options that `Shared` holds."""
    of_text = (
        click.option("--model", metavar="NAME", help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]"),
        click.option("--tokenizer", metavar="NAME", help="A hub name, folder or file, in place of the model's."),
        click.option("--chat-template", metavar="FILE", help="A Jinja template, in place of the model's."),
    )
    of_logs = (
        click.option(
            "--format", type=click.Choice(TITLES), metavar="NAME", help=f"{', '.join(TITLES)}.  [default: detected]"
        ),
        click.option("--field", metavar="PATH", help="Where the request is in each record, as in event.payload."),
        click.option("--tenant-field", metavar="PATH", help="Partition the cache by this field, as in user."),
    )
    own_size = ", or a hash trace's own" if reads_logs else ""
    of_pool = (
        count_option("--block-size", f"Tokens in a block.  [default: {DEFAULT_BLOCK_SIZE}{own_size}]"),
        count_option("--num-blocks", f"Usable blocks in the cache.  [default: {default_pool}]"),
        click.option(
            "--cache-memory", metavar="SIZE", callback=_memory, help="The cache's size in memory, as in 20GiB."
        ),
    )
    of_model = (
        click.option("--device", default="auto", metavar="NAME", help="auto, cuda, cuda:N, mps or cpu."),
        click.option("--dtype", type=click.Choice(DTYPES), default="auto", help="The type of the weights and the KV."),
    )

    return combined(*of_text, *of_logs * reads_logs, *of_pool, *of_model * runs_model)


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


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


@dataclass(frozen=True, slots=True)
class Shared:
    model: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    format: str | None = None
    field: str | None = None
    tenant_field: str | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    cache_memory: int | None = None
    device: str = "auto"
    dtype: str = "auto"

    def __post_init__(self) -> None:
        if self.num_blocks and self.cache_memory is not None:
            raise click.UsageError("--num-blocks and --cache-memory both set the cache's size. Pass one.")

    def text(self) -> "TextOptions":
        from inspector.logs.encoder import TextOptions

        return TextOptions(self.model, self.chat_template, self.tokenizer)

    def read(self, files: tuple[str, ...]) -> "Log":
        from inspector.logs.reader import ReadOptions, read_logs

        # A log is millions of objects that form no cycles, and the collector would walk them again and again.
        gc.set_threshold(1_000_000, 100)
        return read_logs(files, ReadOptions(self.format, self.field, self.tenant_field, self.block_size))

    def block_size_for(self, log: "Log | None") -> int:
        trace = log.trace_block_size if log else None
        if trace and self.block_size and self.block_size % trace:
            raise UserError(
                f"The trace has one id for each {trace} tokens, so it cannot tell what blocks of {self.block_size} "
                f"would share. Leave out --block-size, or pass a multiple of {trace}."
            )
        return self.block_size or trace or DEFAULT_BLOCK_SIZE

    def pool_size(self, block_size: int, rules: str) -> tuple[int | None, list[str]]:
        """The blocks that the user asked for, with no model loaded to tell their size; and warnings."""
        from inspector.analysis.sizing import blocks_in

        if self.cache_memory is None:
            return self.num_blocks, []
        model = self.model or self.tokenizer or DEFAULT_MODEL
        num_blocks, warnings = blocks_in(self.cache_memory, model, self.dtype, block_size, rules)
        if not (self.model or self.tokenizer):
            warnings.append(f"--cache-memory is counted in blocks of {model}, which are small. Pass your --model.")
        return num_blocks, warnings

    def engine_config(self, log: "Log | None", **more: Any) -> EngineConfig:
        """Unless the user sized the pool, it is left for the caller to fit to the log."""
        settings = {
            "num_blocks": self.num_blocks or 1,
            "fit_memory": self.num_blocks is None and self.cache_memory is None,
            **more,
        }
        return EngineConfig(
            model=self.model or DEFAULT_MODEL,
            tokenizer=self.tokenizer,
            device=self.device,
            dtype=self.dtype,
            block_size=self.block_size_for(log),
            cache_memory=self.cache_memory,
            **settings,
        )
