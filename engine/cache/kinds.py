"""The table of caches. It imports nothing heavy, as `--help` lists it."""

from enum import Enum, auto
from typing import NamedTuple

# llama-server's own limit.
MOST_SLOTS = 256
# The tokens of one forward pass: SGLang's `--chunked-prefill-size` on a GPU of 80 GB.
SGLANG_PASS_TOKENS = 8192


class Server(Enum):
    VLLM = auto()
    SGLANG = auto()
    LLAMA_CPP = auto()


class CacheKind(NamedTuple):
    """One server's rules. Callers read these fields, and never test the name."""

    # What `--cache` takes.
    name: str
    # The class, as `module:name`.
    implementation: str
    # The server and release whose rules these are, for the report.
    release: str
    # The server's own default.
    block_size: int
    # The server's flag for a larger cache, with a place for `bytes` or `tokens`.
    size_flag: str = "--kv-cache-memory-bytes {bytes}"
    # Whether it evicts single blocks in the order they were released. The hit rate at every size then follows from
    # one pass, and a viewer can tell the eviction order from the events.
    block_lru: bool = True
    # Whether a block that is released without a key is reused before any cached block.
    reuses_empty_first: bool = True
    # Blocks of the server's memory that it never gives to a request.
    reserved_blocks: int = 1
    # Whether we know how this server schedules requests that overlap, and what it keeps of a hybrid model.
    scheduler_known: bool = False
    # Whether a prompt can be hit only after its forward pass, and a reply only once it has ended. Otherwise a block
    # can be hit as soon as it is allocated, so the requests of one batch share a new prefix.
    stores_after_pass: bool = False
    # Whether it keeps whole sequences in slots, and no blocks. Such a cache ignores salts and model names.
    has_slots: bool = False
    # Whose way of turning a request into a prompt goes with it.
    server: Server = Server.VLLM


VLLM = CacheKind("vllm", "engine.cache.pool:BlockPool", "vLLM 0.35", 64, scheduler_known=True)
LLAMA_CPP = CacheKind(
    "llama.cpp",
    "engine.cache.slots:SlotCache",
    "llama.cpp b9222",
    1,
    "--ctx-size {tokens}",
    block_lru=False,
    reserved_blocks=0,
    has_slots=True,
    server=Server.LLAMA_CPP,
)

CACHE_KINDS = {
    kind.name: kind
    for kind in (
        VLLM,
        CacheKind("vllm-0.23", "engine.cache.pool:BlockPool", "vLLM 0.23", 16, reuses_empty_first=False),
        CacheKind(
            "radix",
            "engine.cache.radix:RadixCache",
            "SGLang 1.0.1",
            1,
            "--max-total-tokens {tokens}",
            block_lru=False,
            reuses_empty_first=False,
            reserved_blocks=0,
            stores_after_pass=True,
            server=Server.SGLANG,
        ),
        LLAMA_CPP,
    )
}
