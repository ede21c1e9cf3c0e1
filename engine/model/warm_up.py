"""Steps of each kind, run before the first request.

torch loads or compiles a kernel when it is first used. Without these steps, that time would be measured as the first
miss, the first hit and the first reply.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.config import EngineConfig
from engine.model.kernels import Span
from engine.timing import CLEAR_MS

_SHORT = 16
# A step is timed up to this many times, and the quickest counts. One that takes long is steady enough at once.
_TIMINGS, _STEADY_SECONDS = 5, 0.1


def usual_steps(info: ev.Ready, config: EngineConfig) -> list[list[Span]]:
    """A miss, a hit beside a reply, and decoding alone and in a batch."""
    hit, reply = (2 * info.block_size, _SHORT), (2 * info.block_size, 1)
    return [_spans(info, step[: config.max_running]) for step in ([(0, _SHORT)], [hit, reply], [reply], [reply] * 3)]


def largest_steps(info: ev.Ready, config: EngineConfig, batch_blocks: int) -> list[list[Span]]:
    """For a GPU, which picks a matrix kernel by the number of rows, and whose memory has a hard end."""

    def doubling(first: int, last: int) -> list[int]:
        return [min(first << times, last) for times in range(((last - 1) // first).bit_length() + 1)]

    prefix, running = 2 * info.block_size, min(config.max_running, config.max_batch_tokens)
    steps = [[(prefix, new)] for new in doubling(_SHORT, config.max_batch_tokens)]
    steps += [[(prefix, 1)] * count for count in doubling(1, running)]
    # No step needs more memory than this: the most tokens at the end of the longest context, beside as many other
    # sequences as may run, each as long as two in a batch can be. Longer ones attend in turn, with no mask.
    others = [(max(batch_blocks // 2, 1) * info.block_size - 1, 1)] * (running - 1)
    steps.append([(info.context_length, config.max_batch_tokens - len(others)), *others])
    return [_spans(info, step) for step in steps]


def _spans(info: ev.Ready, sequences: list[tuple[int, int]]) -> list[Span]:
    """Takes each sequence's cached and new tokens. No block has a key yet, so they may overwrite each other."""
    spans, row = [], 0
    for cached, new in sequences:
        end = min(cached + new, info.context_length, info.num_blocks * info.block_size)
        # Backwards, so that they are gathered, as the blocks of a pool in use are.
        spans.append(Span(row, list(reversed(range(blocks_for(end, info.block_size)))), max(end - new, 0), end))
        row += end - spans[-1].start
    return spans


def with_timings(info: ev.Ready, max_batch_tokens: int, run: Callable[[list[Span]], None]) -> ev.Ready:
    """Times longer and longer prefills, until their tokens clearly add to the time of the step itself."""
    # On a busy machine, long steps wait for a core more often than short ones do. That is no cost of their tokens.
    clock = time.thread_time if info.device == "cpu" else time.perf_counter

    def seconds(tokens: int) -> float:
        spans = [Span(0, list(range(blocks_for(tokens, info.block_size))), 0, tokens)]
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _STEADY_SECONDS:
            started = clock()
            run(spans)
            times.append(clock() - started)
        return min(times)

    longest = min(info.context_length, info.num_blocks * info.block_size, max_batch_tokens)
    if longest <= _SHORT:
        return info
    tokens = _SHORT
    short = long = seconds(tokens)
    if not short:
        # The system's clock is too coarse.
        return info
    while tokens < longest and long < max(2 * short, CLEAR_MS / 1000):
        tokens = min(4 * tokens, longest)
        long = seconds(tokens)
    # Noise can make the longer one seem no slower, or more than its tokens explain.
    token_seconds = min(max(long - short, short / 100) / (tokens - _SHORT), 0.99 * short / _SHORT)
    overhead_ms = 1000 * (short - _SHORT * token_seconds)
    return replace(info, step_overhead_ms=round(overhead_ms, 3), prefill_tokens_per_second=round(1 / token_seconds, 3))
