"""What the options turn into: a log, a tokenizer's options, an engine's config. A server's facts fill their gaps."""

from collections.abc import Iterable
from dataclasses import replace
from io import BytesIO
from typing import Any

from engine.cache.kinds import CACHE_KINDS, VLLM, Server
from engine.config import EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL
from engine.errors import UserError
from inspector.config.settings import OF_LLAMA, Settings, under
from inspector.logs.log import Log
from inspector.logs.reader import store_logs
from inspector.logs.records import ReadOptions
from inspector.logs.server_facts import ServerFacts, settings_of
from inspector.logs.since import Since, parse_since
from inspector.prompts.encoder import TextOptions
from inspector.prompts.prices import parse_prices
from inspector.runtime.progress import Progress, quiet
from inspector.runtime.workers import Workers


def read_log(
    files: Iterable[str | BytesIO], settings: Settings, workers: Workers | None = None, progress: Progress = quiet
) -> Log:
    if settings.prices is not None:
        # Before the work, which can be long.
        parse_prices(settings.prices)
    return store_logs(files, read_options(settings), workers or Workers(), progress, since_of(settings))


def read_options(settings: Settings) -> ReadOptions:
    given = settings.format, settings.field, settings.tenant_field, settings.block_size, settings.group_by
    return ReadOptions(*given, settings.redact, settings.replica_field)


def since_of(settings: Settings) -> Since | None:
    return None if settings.since is None else Since(parse_since(settings.since))


def text_options(settings: Settings, log: Log | None = None) -> TextOptions:
    server = CACHE_KINDS.get(settings.cache or "", VLLM).server
    known = CACHE_KINDS.get(settings.cache or (log.own_server.cache if log and log.own_server else None) or "")
    ignores_key = known is not None and known.server is not Server.SGLANG
    names = settings.model, settings.chat_template, settings.tokenizer
    return TextOptions(*names, server, settings.template_text, ignores_key)


def block_size_for(settings: Settings, log: Log | None, assumed: int = DEFAULT_BLOCK_SIZE) -> int:
    asked, trace = settings.block_size, log.trace_block_size if log else None
    if trace and asked and asked % trace:
        raise UserError(
            f"The trace has one id for each {trace} tokens, so it cannot tell what blocks of {asked} would share. "
            f"Leave out --block-size, or pass a multiple of {trace}."
        )
    return asked or trace or assumed


def engine_config(settings: Settings, log: Log | None, **more: Any) -> EngineConfig:
    """Unless the user sized the pool, it is left for the caller to fit to the log."""
    return EngineConfig(
        model=settings.model or DEFAULT_MODEL,
        tokenizer=settings.tokenizer,
        device=settings.device,
        dtype=settings.dtype,
        block_size=block_size_for(settings, log),
        num_blocks=settings.num_blocks or 1,
        cache_memory=settings.cache_memory,
        fit_memory=settings.num_blocks is None and settings.cache_memory is None,
        **more,
    )


def with_facts(settings: Settings, facts: ServerFacts | None) -> tuple[Settings, list[str]]:
    """The settings, and any warnings. If the user asks for another sort of cache, the server's sizes are not used."""
    if facts is None or settings.provider or facts.cache not in CACHE_KINDS:
        return settings, []
    warnings = []
    if facts.model and not (settings.model or settings.tokenizer):
        from engine.text.store import load_tokenizer

        try:
            load_tokenizer(facts.model)
            settings = replace(settings, model=facts.model)
        except UserError as error:
            warnings.append(f"The server's model cannot be used, so the figures are estimates. {error}")
    settings = replace(settings, template_text=facts.template_text, server=settings_of(facts))
    kind, asked = CACHE_KINDS[facts.cache], CACHE_KINDS.get(settings.cache or "")
    of_blocks = bool(settings.given("cache_memory", "kv_groups", "num_blocks")) or (settings.block_size or 1) > 1
    wants_slots = (
        asked.has_slots if asked else bool(settings.given(*under(OF_LLAMA))) or (kind.has_slots and not of_blocks)
    )
    if wants_slots != kind.has_slots:
        return settings, warnings
    settings = replace(settings, cache=settings.cache or kind.name)
    if kind.has_slots:
        ctx_size = None if settings.num_blocks else settings.ctx_size or facts.ctx_size
        return replace(settings, slots=settings.slots or facts.slots, ctx_size=ctx_size), warnings
    size = settings.block_size or facts.block_size
    if size and facts.block_size and facts.num_blocks and not settings.given("num_blocks", "cache_memory"):
        # Blocks of another size get the same memory.
        settings = replace(settings, num_blocks=max(facts.num_blocks * facts.block_size // size, 1))
    if size and facts.block_size and facts.offload_blocks and not settings.given("offload_blocks", "offload_memory"):
        settings = replace(
            settings,
            offload_blocks=max(facts.offload_blocks * facts.block_size // size, 1),
            offload_chunk=settings.offload_chunk or (facts.offload_chunk if size == facts.block_size else None),
            offload_disk=settings.offload_disk or facts.offload_disk,
        )
    return replace(settings, block_size=size), warnings
