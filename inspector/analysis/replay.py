"""Runs prompts through the engine's own block pool, one at a time and without a model."""

from dataclasses import dataclass

from engine.cache.keys import KeyChain, root_key
from engine.cache.pool import BlockPool
from inspector.logs.encoder import Encoded


@dataclass(frozen=True, slots=True)
class Served:
    cached_tokens: int
    # Measured, and only when a model ran.
    ttft_ms: float | None = None


def chain_of(prompt: Encoded, model: str, block_size: int) -> KeyChain:
    return KeyChain(root_key(model, salt=prompt.request.salt), block_size, prompt.token_ids)


def replay(pool: BlockPool, prompt: Encoded, chain: KeyChain) -> Served:
    """Raises RequestError for a prompt larger than the pool, which a server would refuse."""
    num_tokens = len(prompt.token_ids)
    pool.check_fits(num_tokens)
    hit = pool.match(chain, num_tokens)
    table = pool.acquire(prompt.index, chain, hit)
    pool.grow(table, num_tokens)
    pool.release(table)
    return Served(len(hit) * pool.block_size)
