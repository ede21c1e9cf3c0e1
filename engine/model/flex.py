"""Attention for the sequences with one new token, which reads their blocks in place with FlexAttention.

This is `--attention flex`. torch compiles its kernel during the warm-up. `decode` is the default and the reference.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from engine.errors import UserError
from engine.model.kernels import LayerKind, PlannedAttention, Span, to_index

# Triton's tiles are powers of two from this size on, and must divide a block.
_LEAST_BLOCK = 16
# torch's default. One tile holds a sequence's only query.
_QUERY_TILE = 128


def check_flex(device: torch.device, block_size: int) -> None:
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"--attention flex runs on cpu and cuda, not on {device.type}. Leave it out.")
    if block_size < _LEAST_BLOCK or block_size.bit_count() > 1:
        raise UserError(f"--attention flex needs a --block-size of 16, 32, 64 and so on. It is {block_size}.")


@cache
def _compiled() -> Callable[..., Any]:
    # Uncompiled, it scores every slot of the pool, so a failure to compile must not pass in silence.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


class FlexDecode:
    def __init__(self, spans: Sequence[Span], kind: LayerKind, kv: Tensor, batch_size: int) -> None:
        """Every shape is fixed by the pool and `batch_size`, so that one kernel serves all steps."""
        num_blocks, size = kv.shape[2:4]
        self.rows = to_index([span.row for span in spans], kv.device)
        self._batch_size, self._softcap = batch_size, kind.softcap
        # Of each sequence: the blocks that it reads, and the positions that it sees. The rest of the batch reads none.
        tables = np.zeros((batch_size, max(len(span.blocks) for span in spans)), np.int32)
        counts, oldest, newest = (np.zeros(batch_size, np.int32) for _ in range(3))
        for at, span in enumerate(spans):
            oldest[at], newest[at] = kind.first_seen(span.start), span.start
            blocks = span.blocks[oldest[at] // size :]
            counts[at] = len(blocks)
            tables[at] = blocks + blocks[-1:] * (tables.shape[1] - len(blocks))
        table, count, low, high = (torch.from_numpy(array).to(kv.device) for array in (tables, counts, oldest, newest))
        # The other way round: for each block of the pool, its place in each sequence.
        places = (
            torch.minimum(torch.arange(table.shape[1], device=kv.device), count[:, None] - 1) + low[:, None] // size
        )
        place_of = table.new_full((batch_size, num_blocks), -1).scatter_(1, table.long(), places.int())

        def visible(sequence: Tensor, _head: Tensor, _query: Tensor, slot: Tensor) -> Tensor:
            position = place_of[sequence, slot // size] * size + slot % size
            return (low[sequence] <= position) & (position <= high[sequence])

        def listed(count: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
            return count[:, None, None], pad(blocks, (0, num_blocks - blocks.shape[1]))[:, None, None]

        # A sequence's first and last blocks need `visible`. It sees the whole of those between them.
        self._mask = BlockMask.from_kv_blocks(
            *listed(count.clamp(max=2), torch.stack([table[:, 0], table[:, -1]], dim=1)),
            *listed((count - 2).clamp(min=0), table[:, 1:]),
            BLOCK_SIZE=(_QUERY_TILE, size),
            mask_mod=visible,
            seq_lengths=(1, num_blocks * size),
            compute_q_blocks=False,
        )

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q = query.new_zeros(self._batch_size, query.shape[1], 1, query.shape[2])
        # Scaled here, as a scale that differs by layer would compile a kernel for each.
        q[: len(query), :, 0] = query * scale
        k, v = (pool.flatten(0, 1).transpose(0, 1)[None] for pool in (keys, values))
        attended: Tensor = _compiled()(
            q,
            k,
            v,
            score_mod=_capped(self._softcap) if self._softcap else None,
            block_mask=self._mask,
            scale=1.0,
            enable_gqa=True,
            kernel_options={"BLOCK_N": _LEAST_BLOCK},
        )
        return attended[: len(query), :, 0]


def plan_flex(spans: Sequence[Span], kind: LayerKind, kv: Tensor, batch_size: int) -> list[PlannedAttention]:
    return [FlexDecode(spans, kind, kv, batch_size)]


def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *_: torch.tanh(score / softcap) * softcap
