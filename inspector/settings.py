"""What a user chose of the model, the log's format and the pool, and what those choices turn into."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from msgspec import Struct, structs
from msgspec.structs import replace

from engine.cache.kinds import CACHE_KINDS, VLLM
from engine.cache.spec import CacheSpec
from engine.config import EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL
from engine.errors import UserError, check_choice
from inspector.analysis import run
from inspector.analysis.result import Analysis
from inspector.logs.reader import ReadOptions, read_logs
from inspector.logs.request import Log
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.simulation.choices import MOST_REPLICAS, ROUTERS
from inspector.simulation.replay import Deployment


class Settings(Struct, frozen=True):
    model: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    format: str | None = None
    field: str | None = None
    tenant_field: str | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    cache: str = VLLM.name
    cache_memory: int | None = None
    device: str = "auto"
    dtype: str = "auto"

    def as_options(self) -> Iterator[str]:
        """As they are typed, less those that have their default."""
        for setting in structs.fields(self):
            if (value := getattr(self, setting.name)) != setting.default:
                yield from (
                    f"--{setting.name.replace('_', '-')}",
                    f"{value}B" if setting.name == "cache_memory" else str(value),
                )

    def __post_init__(self) -> None:
        check_choice("cache", self.cache, tuple(CACHE_KINDS))
        if self.num_blocks and self.cache_memory is not None:
            raise UserError("--num-blocks and --cache-memory both set the cache's size. Pass one.")

    def text(self) -> TextOptions:
        return TextOptions(self.model, self.chat_template, self.tokenizer)

    def read(self, files: Iterable[str | BytesIO]) -> Log:
        return read_logs(files, ReadOptions(self.format, self.field, self.tenant_field, self.block_size))

    def block_size_for(self, log: Log | None) -> int:
        trace = log.trace_block_size if log else None
        if trace and self.block_size and self.block_size % trace:
            raise UserError(
                f"The trace has one id for each {trace} tokens, so it cannot tell what blocks of {self.block_size} "
                f"would share. Leave out --block-size, or pass a multiple of {trace}."
            )
        return self.block_size or trace or DEFAULT_BLOCK_SIZE

    def cache_spec(self, log: Log | None) -> tuple[CacheSpec, list[str]]:
        """The cache that the user asked for, with no model loaded to tell a block's size; and warnings."""
        spec = CacheSpec(self.block_size_for(log), self.num_blocks, CACHE_KINDS[self.cache])
        if self.cache_memory is None:
            return spec, []
        from inspector.analysis.sizing import blocks_in

        model = self.model or self.tokenizer or DEFAULT_MODEL
        num_blocks, warnings = blocks_in(self.cache_memory, model, self.dtype, spec.block_size, spec.kind)
        if not (self.model or self.tokenizer):
            warnings.append(f"--cache-memory is counted in blocks of {model}, which are small. Pass your --model.")
        return replace(spec, num_blocks=num_blocks), warnings

    def predict(
        self, log: Log, encoder: Encoder, replicas: int, router: str | None, progress: run.Progress = run.quiet
    ) -> Analysis:
        check_choice("router", router, (None, *ROUTERS))
        if replicas > MOST_REPLICAS:
            raise UserError(f"--replicas can be at most {MOST_REPLICAS:,}.")
        if router and replicas == 1:
            raise UserError("--router needs --replicas 2 or more.")
        if self.device != "auto" or (self.dtype != "auto" and self.cache_memory is None):
            raise UserError("--device and --dtype need --engine, or --dtype --cache-memory: a replay runs no model.")
        spec, warnings = self.cache_spec(log)
        analysis = run.predict(log, encoder, Deployment(spec, replicas, router or ROUTERS[0]), progress)
        analysis.warnings.extend(warnings)
        return analysis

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
