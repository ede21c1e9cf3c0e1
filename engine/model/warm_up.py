"""Steps of each kind, run before the first request.

torch loads or compiles a kernel when it is first used. Without these steps, that time would be measured as the first
miss, the first hit and the first reply.
"""

import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.model.kernels import Span
from engine.timing import CLEAR_MS

_SHORT = 16
# A step is timed up to this many times, and the quickest counts. One that takes long is steady enough at once.
_TIMINGS, _STEADY_SECONDS = 5, 0.1


def warm_up_steps(info: ev.Ready, max_batch_tokens: int, max_running: int) -> Iterator[list[Span]]:
    """No block has a key yet, so what these write is never read, and they may overwrite each other."""
    longest = min(info.context_length, info.num_blocks * info.block_size)

    def step(*pieces: tuple[int, int, int]) -> list[Span]:
        """Of each sequence: its first block, its cached tokens and its new ones."""
        spans, row = [], 0
        for first, cached, new in pieces[:max_running]:
            end = min(cached + new, longest)
            # Backwards, so that they are gathered, as the blocks of a pool in use are.
            blocks = islice(cycle(range(info.num_blocks - 1, -1, -1)), first, first + blocks_for(end, info.block_size))
            spans.append(Span(row, list(blocks), max(end - new, 0), end))
            row += end - spans[-1].start
        return spans

    prefix = 2 * info.block_size
    yield step((0, 0, _SHORT))
    yield step((0, prefix, _SHORT))
    yield step((0, prefix, 1))
    yield step((0, prefix, 1), (0, prefix, 1), (3, prefix, 1))
    if info.device == "cpu":
        return
    # A GPU picks a matrix kernel by the number of rows. The largest step also shows whether its activations fit.
    new = _SHORT
    while new < max_batch_tokens:
        new = min(2 * new, max_batch_tokens)
        yield step((0, prefix, new))
    yield step(*[(0, prefix, 1)] * max_running)


def with_timings(info: ev.Ready, max_batch_tokens: int, run: Callable[[list[Span]], None]) -> ev.Ready:
    """Times longer and longer prefills, until their tokens clearly add to the time of the step itself."""

    def seconds(tokens: int) -> float:
        spans = [Span(0, list(range(blocks_for(tokens, info.block_size))), 0, tokens)]
        times: list[float] = []
        while len(times) < _TIMINGS and sum(times) < _STEADY_SECONDS:
            started = time.perf_counter()
            run(spans)
            times.append(time.perf_counter() - started)
        return min(times)

    longest = min(info.context_length, info.num_blocks * info.block_size, max_batch_tokens)
    if longest <= _SHORT:
        return info
    tokens = _SHORT
    short = long = seconds(tokens)
    while tokens < longest and long < max(2 * short, CLEAR_MS / 1000):
        tokens = min(4 * tokens, longest)
        long = seconds(tokens)
    # Noise can make the longer one seem no slower, or more than its tokens explain.
    token_seconds = min(max(long - short, short / 100) / (tokens - _SHORT), 0.99 * short / _SHORT)
    overhead_ms = 1000 * (short - _SHORT * token_seconds)
    return replace(info, step_overhead_ms=round(overhead_ms, 3), prefill_tokens_per_second=round(1 / token_seconds, 3))
