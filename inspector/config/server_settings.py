"""The user's options, with what the server said of itself where they are silent."""

from msgspec.structs import replace

from engine.cache.kinds import CACHE_KINDS
from engine.errors import UserError
from inspector.config.settings import SLOT_OPTIONS, Settings
from inspector.logs.log import Log
from inspector.logs.server_facts import ServerFacts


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
    settings = replace(settings, template_text=facts.template_text)
    kind, asked = CACHE_KINDS[facts.cache], CACHE_KINDS.get(settings.cache or "")
    of_blocks = bool(settings.given("cache_memory", "kv_groups", "num_blocks")) or (settings.block_size or 1) > 1
    wants_slots = (
        asked.has_slots if asked else bool(settings.given(*SLOT_OPTIONS)) or (kind.has_slots and not of_blocks)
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
    return replace(settings, block_size=size), warnings


def for_log(settings: Settings, log: Log) -> Settings:
    """With the facts of the server that the log names. Any warnings are added to the log's."""
    settings, warnings = with_facts(settings, log.server)
    log.warnings.extend(warnings)
    return settings
