"""What each of a model's layers keeps in the cache, and how vLLM lays that out in groups and blocks."""

import math
from collections import Counter

from msgspec import Struct

from engine.cache.groups import MAMBA, Group, Groups
from engine.cache.keys import blocks_for
from engine.saved import Saved, saved_answer

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# While the largest kind of layer outnumbers the smallest by less than this factor, vLLM pads, and does not split.
_PAD_BELOW = 1.5
# The smallest blocks that vLLM's attention kernels take.
_LEAST_BLOCK, _LEAST_LATENT_BLOCK = 16, 128
# In 8 bits, this many values share one 4-byte scale.
_VALUES_PER_SCALE = 128


class Precision(Struct, frozen=True):
    """How a server stores the cache."""

    # The bytes of a value in the model's type, and in its KV.
    model_bytes: int = 2
    kv_bytes: int = 2
    # Whether latent attention has DeepSeek's own 8-bit layout, which keeps the rotated part in 16 bits.
    scaled_latent: bool = False
    tensor_parallel_size: int = 1


class Attention(Struct, frozen=True, tag=True):
    group: Group
    kv_heads: int
    head_size: int

    def token_bytes(self, precision: Precision) -> int:
        return 2 * max(self.kv_heads // precision.tensor_parallel_size, 1) * self.head_size * precision.kv_bytes


class LatentAttention(Struct, frozen=True, tag=True):
    """MLA keeps one vector for a token, and every GPU has all of it."""

    group: Group
    rank: int
    rope_size: int
    # Of a sparse model's index, which is kept in 8 bits beside it.
    index_size: int = 0

    def token_bytes(self, precision: Precision) -> int:
        index = self.index_size + 4 * self.index_size // _VALUES_PER_SCALE
        if precision.kv_bytes == 1 and (precision.scaled_latent or self.index_size):
            return self.rank + 4 * self.rank // _VALUES_PER_SCALE + 2 * self.rope_size + index
        return (self.rank + self.rope_size) * precision.kv_bytes + index


class State(Struct, frozen=True, tag=True):
    """A recurrent layer. It keeps a fixed number of values of each of two kinds, however long the sequence."""

    convolution: int
    recurrent: int
    # Of a recurrent value, where the model asks for a type of its own.
    recurrent_bytes: int | None = None
    # The kernel can hand out a state in mid-chunk at multiples of this many tokens.
    step: int = 1
    group: Group = MAMBA

    def bytes(self, precision: Precision) -> int:
        size = self.recurrent_bytes or precision.model_bytes
        return (self.convolution * precision.model_bytes + self.recurrent * size) // precision.tensor_parallel_size


Layer = Attention | LatentAttention | State


class KvShape(Struct, frozen=True):
    # Those that have a cache of their own, in order.
    layers: tuple[Layer, ...]
    # Whether the checkpoint asks for KV in 8 bits.
    fp8: bool = False
    # What we know to be inexact, each as the end of a sentence that begins with the model's name.
    doubts: tuple[str, ...] = ()

    @property
    def group_size(self) -> int:
        """The layers in each group."""
        counts = Counter(layer.group for layer in self.layers).values()
        return max(counts) if max(counts) < _PAD_BELOW * min(counts) else min(counts)

    @property
    def groups(self) -> Groups:
        counts = Counter(layer.group for layer in self.layers)
        return tuple(group for group, count in counts.items() for _ in range(blocks_for(count, self.group_size)))

    def token_bytes(self, precision: Precision) -> int:
        """For one attention layer. Where they differ, vLLM's pages have the size of the largest."""
        return max((layer.token_bytes(precision) for layer in self.layers if not isinstance(layer, State)), default=0)

    def state_bytes(self, precision: Precision) -> int:
        return max((layer.bytes(precision) for layer in self.layers if isinstance(layer, State)), default=0)

    def state_tokens(self, precision: Precision) -> int:
        """How many tokens of attention take the room of one state. A block has at least this many."""
        return blocks_for(self.state_bytes(precision), self.token_bytes(precision) or 2**62)

    def block_size(self, asked: int, precision: Precision) -> int:
        """What vLLM makes of the block size that it is asked for, on a model with recurrent layers."""
        latent = any(isinstance(layer, LatentAttention) for layer in self.layers)
        least = max(asked, _LEAST_LATENT_BLOCK if latent else _LEAST_BLOCK)
        unit = math.lcm(least, *(layer.step for layer in self.layers if isinstance(layer, State)))
        return unit * max(blocks_for(self.state_tokens(precision), unit), 1)

    def block_bytes(self, block_size: int, precision: Precision, groups: Groups | None = None) -> int:
        """On one GPU, whichever group has the block. `groups` are those in use, if they are not the model's own."""
        layers = self.group_size if groups in (None, self.groups) else blocks_for(len(self.layers), len(groups or ()))
        return layers * (block_size * self.token_bytes(precision) or self.state_bytes(precision))


class SavedShape(Saved, frozen=True):
    shape: KvShape


def load_shape(model: str) -> KvShape:
    """Raises UserError if its config cannot be had or read."""
    return saved_answer("engine.kv_config", model, SavedShape, "shapes").shape
