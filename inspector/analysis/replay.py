"""Runs prompts through a cache, one at a time and without a model."""

from dataclasses import dataclass

from engine.cache.keys import KeyChain
from engine.cache.pool import BlockPool, check_fits
from engine.cache.radix import RadixCache
from inspector.logs.encoded import Encoded


@dataclass(frozen=True, slots=True)
class Served:
    cached_tokens: int
    # Measured, and only when a model ran.
    ttft_ms: float | None = None


@dataclass(frozen=True, slots=True)
class CacheOptions:
    rules: str
    block_size: int
    # None for an unlimited cache.
    num_blocks: int | None


class Replay:
    def __init__(self, options: CacheOptions) -> None:
        self._options = options
        self._cache: BlockPool | RadixCache
        if options.rules == "radix":
            self._cache = RadixCache(options.block_size, options.num_blocks)
        else:
            self._cache = BlockPool(options.block_size, options.num_blocks, empty_first=options.rules == "vllm")

    @property
    def evictions(self) -> int:
        return self._cache.evictions

    def serve(self, prompt: Encoded, chain: KeyChain) -> Served:
        """Extends `chain` by the output. Raises RequestError for a prompt that a server would refuse as too large."""
        size, num_blocks = self._options.block_size, self._options.num_blocks
        check_fits(prompt.num_tokens, size, num_blocks)
        # A reply ends where the pool does.
        output = prompt.output_ids[: None if num_blocks is None else num_blocks * size - prompt.num_tokens]
        chain.extend(output)
        return Served(self._cache.serve(chain, prompt.num_tokens, prompt.num_tokens + len(output)) * size)
