"""What an engine is started with, and what a request asks of it."""

import math

from msgspec import Struct

from engine.defaults import ATTENTIONS, DEFAULT_BLOCK_SIZE, DEFAULT_MODEL
from engine.errors import RequestError

MAX_BATCH_TOKENS = 2048
# Tokens in a step while other requests run. A whole prompt in one step would hold up their replies, and a cancel.
BUSY_BATCH_TOKENS = 512


class EngineConfig(Struct, frozen=True):
    model: str = DEFAULT_MODEL
    # None for the model's own.
    tokenizer: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    block_size: int = DEFAULT_BLOCK_SIZE
    num_blocks: int = 256
    # In bytes. Takes the place of `num_blocks`.
    cache_memory: int | None = None
    # Take fewer blocks than `num_blocks` when memory is short, rather than refuse to start.
    fit_memory: bool = False
    # Tokens computed in one step. A longer prompt is prefilled in chunks.
    max_batch_tokens: int = MAX_BATCH_TOKENS
    max_running: int = 64
    # Slows decoding to a pace that a viewer can follow. Never delays a first token.
    min_decode_seconds: float = 0.0
    # Leave a core to our other process. torch's threads wait for each other, so one that shares a core slows all.
    spare_a_core: bool = False
    # A ZeroMQ endpoint on which others can subscribe too.
    events: str | None = None
    # How a batch of decoding sequences reads its blocks: one of `ATTENTIONS`.
    attention: str = ATTENTIONS[0]
    # A demo's usual prefix, in tokens. If the device needs a multiple of it, the pool grows by that factor.
    demo_prefix: int | None = None


class SamplingParams(Struct, frozen=True):
    """How tokens are chosen and when to stop. None of it enters a block key."""

    max_tokens: int = 16
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False

    def check(self) -> None:
        if self.max_tokens < 1:
            raise RequestError(f"max_tokens is {self.max_tokens}; it must be at least 1.")
        if not 0 <= self.temperature < math.inf:
            raise RequestError(f"temperature is {self.temperature}; it must be 0 or more.")
        if not 0 < self.top_p <= 1:
            raise RequestError(f"top_p is {self.top_p}; it must be above 0 and at most 1.")
        if "" in self.stop:
            raise RequestError("A stop string is empty; remove it.")
