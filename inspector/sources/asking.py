"""Asks a server which cache it has, and for which model."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import LLAMA_CPP, VLLM
from engine.events import SlotRules
from inspector.logs.server_facts import ServerFacts, facts_in
from inspector.sources.attach.address import is_loopback
from inspector.sources.attach.discovery import server_root
from inspector.sources.attach.metrics import Metrics, fetch

T = TypeVar("T")

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NO_MODEL = {
    "The server names no model that we can load, so the figures are estimates. Pass its --model.": (
        "model",
        "tokenizer",
    )
}
_NO_SIZE = {"The server's metrics do not give its cache's size. Pass --num-blocks.": ("num_blocks", "cache_memory")}
_NO_TIER_SIZE: dict[str, tuple[str, ...]] = {
    "The server has an offload tier, and does not tell its size. Pass --offload-memory, or predictions will be low.": (
        "offload_memory",
        "offload_blocks",
    )
}
_OF_LLAMA_SERVER = {
    "llama-server does not tell its --cache-ram or --cache-reuse. Pass them if you changed them.": (
        "cache_ram",
        "cache_reuse",
    ),
    **_NO_MODEL,
}


class _Card(Struct):
    id: str
    owned_by: str | None = None
    # vLLM's name for what it loaded, where `id` is only what it is called by.
    root: str | None = None
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card] = []


class _Generation(Struct):
    n_ctx: int = 0


class _Props(Struct):
    total_slots: int = 0
    default_generation_settings: _Generation | None = None
    chat_template: str | None = None

    @property
    def context(self) -> int:
        """Of each slot."""
        return self.default_generation_settings.n_ctx if self.default_generation_settings else 0


class Answers(Struct, frozen=True):
    facts: ServerFacts | None
    # The model names that it answers to.
    names: list[str]
    # Each with the settings that would settle it.
    doubts: Mapping[str, tuple[str, ...]]
    # The most tokens of one request, its reply included.
    context: int | None = None
    # See `Metrics.age`.
    age: float = 0

    def doubts_for(self, given: Callable[..., list[str]]) -> list[str]:
        """`given` tells which of some settings the user gave."""
        return [text for text, names in self.doubts.items() if not given(*names)]


def ask(upstream: str) -> Answers:
    """Raises UserError if nothing answers there. No credential is sent."""
    server = server_root(upstream)
    cards = _page(f"{server}/v1/models", _Cards).data
    names = [card.id for card in cards]
    if cards and cards[0].owned_by == "llamacpp":
        props = _page(f"{server}/props", _Props)
        return Answers(_of_llama_server(props), names, _OF_LLAMA_SERVER, props.context or None)
    metrics = Metrics.of(server)
    block_size, num_blocks = metrics.size(None)
    is_sglang = any(sample.name.startswith("sglang:") for sample in metrics.samples)
    is_sglang |= bool(cards) and cards[0].owned_by == "sglang"
    if not (block_size or is_sglang or (cards and cards[0].owned_by == "vllm")):
        return Answers(None, names, {})
    model = _loadable(cards[0].root or cards[0].id, server) if cards else None
    is_off, dtype = metrics.label("enable_prefix_caching") == "False", metrics.label("cache_dtype") or ""
    cache = "radix" if is_sglang else VLLM.name
    facts = ServerFacts(cache, model, block_size or None, num_blocks or None, caching_off=is_off)
    if dtype.startswith("fp8"):
        facts = replace(facts, kv_cache_dtype=dtype)
    doubts: dict[str, tuple[str, ...]] = {**({} if model else _NO_MODEL), **({} if num_blocks else _NO_SIZE)}
    if (tier := metrics.tier(None)).tokens and block_size:
        sizes = {"offload_blocks": tier.tokens // block_size, "offload_chunk": tier.chunk}
        facts = replace(facts, **sizes, offload_disk=metrics.has_disk())
    elif metrics.offloads():
        doubts |= _NO_TIER_SIZE
    if is_off:
        doubts["The server's prefix cache is off. Start it with --enable-prefix-caching."] = ()
    return Answers(facts, names, doubts, cards[0].max_model_len if cards else None, metrics.age())


def _page(url: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(fetch(url) or b"{}", type=shape)
    except msgspec.MsgspecError:
        return shape()


def _of_llama_server(props: _Props) -> ServerFacts | None:
    # Unless -np is given, its slots share one buffer, and each is said to have all of it.
    slots = None if props.total_slots in (0, SlotRules().count) else props.total_slots
    sizes = {"slots": slots, "ctx_size": props.context * (slots or 1) or None}
    return facts_in({"cache": LLAMA_CPP.name, "template_text": props.chat_template or None, **sizes})


def _loadable(name: str, server: str) -> str | None:
    if is_loopback(urlsplit(server).hostname or "") and (Path(name) / "config.json").is_file():
        return str(Path(name).resolve())
    return name if _HUB_NAME.fullmatch(name) else None
