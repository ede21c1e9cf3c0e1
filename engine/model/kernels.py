"""What every way to attend shares: how it is planned and called, and the call to torch's kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engine.model.inputs import Index

# cuDNN is left out, as it builds a plan for each new shape, and each decoding step has a new length. The last one
# keeps every score in memory, and is only for what the others refuse, such as an odd head size.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Takes the queries, one layer of the pool and the scale. The queries and the result are (1, rows, heads, head size).
Attend = Callable[[Tensor, Tensor, float], Tensor]


class Span(Struct, frozen=True):
    """One sequence's part of a step: its tokens `start:end`, which are packed from `row` on."""

    row: int
    # Its block table, which ends with the block of its last token.
    blocks: list[int]
    start: int
    end: int


class LayerKind(NamedTuple):
    """What a plan depends on. Most models have one kind of layer, and some have two."""

    # How many query heads share a KV head.
    groups: int
    window: int | None = None
    softcap: float | None = None

    def first_seen(self, position: int) -> int:
        """The position of the oldest key that the query at `position` attends to."""
        return max(position + 1 - self.window, 0) if self.window else 0


class PlannedAttention(Protocol):
    """Planned on the host for some of a step's queries. It has shapes and places in the inputs, and no tensor."""

    @property
    def rows(self) -> Index:
        """Which of the step's tokens it serves."""

    def bind(self, buffer: Tensor, kv: Tensor) -> Attend:
        """Makes its masks on the device, once for all layers of its kind."""


def chosen_backends() -> AbstractContextManager[object]:
    return sdpa_kernel(_BACKENDS, set_priority=True)


def block_reader(blocks: Index, buffer: Tensor, kv: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes a layer of the pool, and gives those blocks as (keys or values, slot, KV head, head size)."""
    index, shape = blocks.bind(buffer), (2, -1, *kv.shape[4:])
    if isinstance(index, slice):
        return lambda layer: layer[:, index].view(shape)
    # Along the first dimension, as a CPU copies along the second with one thread.
    both = torch.cat([index, index + kv.shape[2]])
    return lambda layer: layer.flatten(0, 1).index_select(0, both).view(shape)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    """`mask` is added to the scores: SDPA would convert booleans again in each layer.

    Callers never pass `enable_gqa`: in float32 on CUDA, only the back end that keeps every score takes it.
    """
    if softcap is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # SDPA has no softcap.
    scores = torch.tanh(q @ k.transpose(2, 3) * (scale / softcap)) * softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
