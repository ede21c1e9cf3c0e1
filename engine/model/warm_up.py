"""Steps of each kind, run before the first request.

torch loads or compiles a kernel when it is first used. Without these steps, that time would be measured as the first
miss, the first hit and the first reply.
"""

from collections.abc import Iterator
from itertools import cycle, islice

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.model.kernels import Span

_SHORT = 16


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
