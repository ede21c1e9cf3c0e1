"""What the warm-up's timings say of first tokens, so that a demo can size its prompts for the device."""

import math

from msgspec.structs import replace

from engine import events as ev
from engine.config import BUSY_BATCH_TOKENS, MAX_BATCH_TOKENS

# How many times sooner a hit should be. The estimate leaves out that a hit reads its prefix, so it needs some margin.
_CLEAR_FACTOR = 4
# And by how much. A busy machine keeps any process waiting for a few milliseconds.
CLEAR_MS = 10
_QUESTION_TOKENS = 16


def prefix_for_clear_hit(info: ev.Ready, new_tokens: int) -> int | None:
    """The shortest prefix, in tokens of whole blocks, whose hit is clearly faster than its miss.

    `new_tokens` follow the prefix. None if the model's context is too short for that. The caller checks its pool.
    """
    if not (info.step_overhead_ms and info.prefill_tokens_per_second):
        # No model was timed, so any prefix will do.
        return info.block_size
    overhead_ms, token_ms = info.step_overhead_ms, 1000 / info.prefill_tokens_per_second

    def first_token_ms(computed: int) -> float:
        steps = 1 + math.ceil(max(computed - MAX_BATCH_TOKENS, 0) / BUSY_BATCH_TOKENS)
        return steps * overhead_ms + computed * token_ms

    hit_ms = first_token_ms(new_tokens)
    wanted_ms = max(_CLEAR_FACTOR * hit_ms, hit_ms + CLEAR_MS)
    prefixes = range(info.block_size, info.context_length - new_tokens + 1, info.block_size)
    return next((prefix for prefix in prefixes if first_token_ms(prefix + new_tokens) >= wanted_ms), None)


def demo_stretch(info: ev.Ready, prefix: int) -> int | None:
    """How many times its usual `prefix` a demo needs, or None. The rest of a request may be twice `prefix`."""
    needed = prefix_for_clear_hit(replace(info, context_length=info.context_length - 2 * prefix), _QUESTION_TOKENS)
    return None if needed is None else max(round(needed / prefix), 1)
