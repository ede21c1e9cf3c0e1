"""What a user chose of the model, the log's format and the pool, and what those choices turn into."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from msgspec import Struct, structs

from engine.cache.kinds import CACHE_KINDS, MOST_SLOTS, VLLM
from engine.config import EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, KV_CACHE_DTYPES
from engine.errors import UserError, check_choice
from inspector.logs.log import Log
from inspector.logs.reader import store_logs
from inspector.logs.records import ReadOptions
from inspector.logs.request import Provider
from inspector.predict.choices import HOSTED_CACHES
from inspector.prompts.encoder import TextOptions
from inspector.prompts.prices import parse_prices
from inspector.runtime.progress import Progress, quiet
from inspector.runtime.workers import Workers

_MOST = 2**31
# Of each number: its type, and its least and greatest value.
_RANGES: dict[str, tuple[Any, float, float]] = {
    "cache_memory": (int, 0, 2**100),
    "max_num_seqs": (int, 1, _MOST),
    "max_num_batched_tokens": (int, 1, _MOST),
    "step_ms": (int | float, 0.01, 1_000_000),
    "tensor_parallel_size": (int, 1, 1024),
    "slots": (int, 1, MOST_SLOTS),
    "cache_ram": (int, -1, _MOST),
    "cache_reuse": (int, 0, _MOST),
    "slot_prompt_similarity": (int | float, 0, 1),
    "ctx_size": (int, 1, _MOST),
}
SLOT_OPTIONS = ("slots", "cache_ram", "cache_reuse", "slot_prompt_similarity", "ctx_size")
_OF_A_SIMULATION = (
    "kv_groups",
    "max_num_seqs",
    "max_num_batched_tokens",
    "step_ms",
    "kv_cache_dtype",
    "tensor_parallel_size",
    *SLOT_OPTIONS,
)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


class Settings(Struct, frozen=True):
    model: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    format: str | None = None
    field: str | None = None
    tenant_field: str | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    cache: str | None = None
    cache_memory: int | None = None
    device: str = "auto"
    dtype: str = "auto"
    kv_groups: str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    step_ms: float | None = None
    kv_cache_dtype: str | None = None
    tensor_parallel_size: int | None = None
    slots: int | None = None
    cache_ram: int | None = None
    cache_reuse: int | None = None
    slot_prompt_similarity: float | None = None
    ctx_size: int | None = None
    cache_rules: str | None = None
    prices: str | tuple[float, ...] | None = None
    group_by: str | None = None
    # The chat template that a server gave. No option sets it.
    template_text: str | None = None

    @property
    def provider(self) -> Provider | None:
        """Whose hosted cache the user asked for."""
        return Provider(self.cache) if self.cache in HOSTED_CACHES else None

    def as_options(self) -> Iterator[str]:
        """As they are typed, less those that have their default."""
        for setting in structs.fields(self):
            if (value := getattr(self, setting.name)) != setting.default:
                yield from (_flag(setting.name), f"{value}B" if setting.name == "cache_memory" else str(value))

    def given(self, *names: str) -> list[str]:
        """Of these settings, the flags of those that the user gave."""
        return [_flag(name) for name in names if getattr(self, name) is not None]

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, (None, *CACHE_KINDS, *HOSTED_CACHES))
        if self.prices is not None:
            parse_prices(self.prices)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, (None, *KV_CACHE_DTYPES))
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and least <= value <= most):
                what = "a whole number" if kind is int else "a number"
                raise UserError(f"{_flag(name)} takes {what} from {least:,} to {most:,}, not {value!r}.")
        if self.num_blocks and self.cache_memory is not None:
            raise UserError("--num-blocks and --cache-memory both set the cache's size. Pass one.")

    def check_for_engine(self, way_out: str) -> None:
        """The embedded engine has one cache, with a place for every layer in every block."""
        others = ["--cache"] * (self.cache not in (None, VLLM.name)) + self.given(*_OF_A_SIMULATION)
        if others:
            raise UserError(f"{others[0]} needs a replay: the engine follows vLLM's current rules. {way_out}")

    def text(self) -> TextOptions:
        server = CACHE_KINDS.get(self.cache or "", VLLM).server
        return TextOptions(self.model, self.chat_template, self.tokenizer, server, self.template_text)

    def read(self, files: Iterable[str | BytesIO]) -> Log:
        """With all its requests in memory."""
        return self.store(files, Workers()).in_memory()

    def store(self, files: Iterable[str | BytesIO], workers: Workers, progress: Progress = quiet) -> Log:
        options = ReadOptions(self.format, self.field, self.tenant_field, self.block_size, self.group_by)
        return store_logs(files, options, workers, progress)

    def block_size_for(self, log: Log | None) -> int:
        trace = log.trace_block_size if log else None
        if trace and self.block_size and self.block_size % trace:
            raise UserError(
                f"The trace has one id for each {trace} tokens, so it cannot tell what blocks of {self.block_size} "
                f"would share. Leave out --block-size, or pass a multiple of {trace}."
            )
        return self.block_size or trace or DEFAULT_BLOCK_SIZE

    def engine_config(self, log: Log | None, **more: Any) -> EngineConfig:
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
