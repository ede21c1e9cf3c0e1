"""What every way to attend shares: its inputs, how it reads the pool, and the call to torch's kernels."""

from array import array
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# cuDNN is left out, as it builds a plan for each new shape, and each decoding step has a new length. The last one
# keeps every score in memory, and is only for what the others refuse, such as an odd head size.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# A slice stands for consecutive indexes, which are read without a copy.
Index = Tensor | slice


class Span(Struct, frozen=True):
    """One sequence's part of a step: its tokens `start:end`, which are packed from `row` on."""

    row: int
    # Its block table, which ends with the block of its last token.
    blocks: list[int]
    start: int
    end: int


class LayerKind(Struct, frozen=True):
    """What a plan depends on. Most models have one kind of layer, and some have two."""

    # How many query heads share a KV head.
    groups: int
    window: int | None = None
    softcap: float | None = None

    def first_seen(self, position: int) -> int:
        """The position of the oldest key that the query at `position` attends to."""
        return max(position + 1 - self.window, 0) if self.window else 0


class PlannedAttention(Protocol):
    """Planned once a step for some of its queries, and run by each layer of one kind."""

    @property
    def rows(self) -> Index:
        """Which of the step's tokens it serves."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """`query` and the result are (rows, heads, head size). The pools are (blocks, slots, KV heads, head size)."""


def chosen_backends() -> AbstractContextManager[object]:
    return sdpa_kernel(_BACKENDS, set_priority=True)


def to_index(values: list[int], device: torch.device) -> Index:
    consecutive = range(values[0], values[-1] + 1)
    if len(values) == len(consecutive) and values == list(consecutive):
        return slice(consecutive.start, consecutive.stop)
    # Several times quicker than `torch.tensor`, which counts with tens of thousands of blocks.
    return torch.frombuffer(array("q", values), dtype=torch.int64).to(device)


def select(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask to add to the scores. SDPA would make one from booleans again in each layer."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    """Callers never pass `enable_gqa`: in float32 on CUDA, only the back end that keeps every score takes it."""
    if softcap is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # SDPA has no softcap.
    scores = torch.tanh(q @ k.transpose(2, 3) * (scale / softcap)) * softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
