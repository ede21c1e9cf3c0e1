"""Attention for the sequences with one new token, which reads their blocks in place with FlexAttention.

This is `--attention flex`. torch compiles its kernel during the warm-up. `decode` is the default and the reference.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from engine.errors import UserError
from engine.model.inputs import Inputs
from engine.model.kernels import Attend, LayerKind, Span, next_power_of_two

# Triton's tiles are powers of two from the first size on, and must divide a block.
_LEAST_TILE, _LARGEST_TILE = 16, 64
# torch's default. One tile holds all of a KV head's queries.
_QUERY_TILE = 128
# Thread blocks that share a sequence's keys. torch's own choice goes by the padded batch, and would be 1.
_SPLITS = 8
# What torch compiles the kernel with.
COMPILERS = {"cpu": "a working C++ compiler", "cuda": "Triton, a C compiler and Python's headers"}


def check_flex(device: torch.device, block_size: int) -> None:
    if device.type not in COMPILERS:
        raise UserError(f"--attention flex runs on cpu and cuda, not on {device.type}. Leave it out.")
    if block_size < _LEAST_TILE or block_size.bit_count() > 1:
        raise UserError(f"--attention flex needs a --block-size of 16, 32, 64 and so on. It is {block_size}.")


@cache
def _compiled() -> Callable[..., Any]:
    # Uncompiled, it scores every slot of the pool, so a failure to compile must not pass in silence.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


class FlexDecode:
    def __init__(self, spans: Sequence[Span], kind: LayerKind, kv: Tensor, inputs: Inputs, batch_size: int) -> None:
        """The kernel's shapes are fixed by the pool and `batch_size`, so that one kernel serves all steps."""
        self.rows = inputs.add_index([span.row for span in spans])
        self._count, self._batch_size, self._kind, self._kernel = len(spans), batch_size, kind, _compiled()
        tables = [span.blocks[kind.first_seen(span.start) // kv.shape[3] :] for span in spans]
        width = min(next_power_of_two(max(map(len, tables))), kv.shape[2])
        # A line for each sequence: how many blocks it reads, the first and last positions that it sees, and the blocks.
        lines: list[int] = []
        for span, blocks in zip(spans, tables, strict=True):
            lines += len(blocks), kind.first_seen(span.start), span.start
            lines += blocks + blocks[-1:] * (width - len(blocks))
        self._lines = inputs.add(lines)

    def bind(self, buffer: Tensor, kv: Tensor) -> Attend:
        num_blocks, size, kv_heads, head_size = kv.shape[2:]
        # The rest of the batch reads no block.
        lines = pad(buffer[self._lines].view(self._count, -1), (0, 0, 0, self._batch_size - self._count))
        count, low, high = (lines[:, column].int() for column in range(3))
        table = lines[:, 3:]
        # The other way round: for each block of the pool, its place in each sequence.
        places = torch.arange(table.shape[1], device=kv.device).minimum(count[:, None] - 1) + low[:, None] // size
        place_of = count.new_full((self._batch_size, num_blocks), -1).scatter_(1, table, places.int())

        def visible(sequence: Tensor, _head: Tensor, _query: Tensor, slot: Tensor) -> Tensor:
            position = place_of[sequence, slot // size] * size + slot % size
            return (low[sequence] <= position) & (position <= high[sequence])

        # No block is listed as full: the kernel would then split the pool's length, and not the sequence's.
        mask = BlockMask.from_kv_blocks(
            count[:, None, None],
            pad(table.int(), (0, num_blocks - table.shape[1]))[:, None, None],
            BLOCK_SIZE=(_QUERY_TILE, size),
            mask_mod=visible,
            seq_lengths=(self._kind.groups, num_blocks * size),
            compute_q_blocks=False,
        )

        def run(query: Tensor, layer: Tensor, scale: float) -> Tensor:
            # The heads that share a KV head become query rows, as with `enable_gqa` the decoding kernel is only taken
            # if their number is a power of two.
            q = query.new_zeros(self._batch_size, kv_heads, self._kind.groups, head_size)
            # Scaled here, as a scale that differs by layer would compile a kernel for each.
            q[: self._count] = query.reshape(-1, *q.shape[1:]) * scale
            k, v = layer.flatten(1, 2).transpose(1, 2)[:, None].unbind()
            attended: Tensor = self._kernel(
                q,
                k,
                v,
                score_mod=_capped(self._kind.softcap) if self._kind.softcap else None,
                block_mask=mask,
                scale=1.0,
                kernel_options={"BLOCK_N": min(size, _LARGEST_TILE), "SPLIT_KV": _SPLITS},
            )
            return attended[: self._count].reshape(query.shape)

        return run


def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *_: torch.tanh(score / softcap) * softcap
