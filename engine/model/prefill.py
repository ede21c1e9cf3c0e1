"""Attention for one sequence with several new tokens. No mask ever has the size of queries by context."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from engine.model.device import Tuning
from engine.model.inputs import Index, Inputs
from engine.model.kernels import Attend, LayerKind, Span, attend, block_reader

# Queries in one call, where a mask has to exist. Each call skips the keys after its last query and before its window.
_TILE = 256


class Prefill:
    def __init__(self, span: Span, kind: LayerKind, kv: Tensor, inputs: Inputs, tuning: Tuning) -> None:
        self._span, self._kind, self._tuning = span, kind, tuning
        self._first_block = kind.first_seen(span.start) // kv.shape[3]
        self.rows = Index(span.row, span.row + span.end - span.start)
        self._blocks = inputs.add_index(span.blocks[self._first_block :])

    def bind(self, buffer: Tensor, kv: Tensor) -> Attend:
        span, kind, read = self._span, self._kind, block_reader(self._blocks, buffer, kv)
        plain = kind.softcap is None and not kind.first_seen(span.end - 1)
        step = span.end - span.start if plain and self._tuning.has_causal_kernel else _TILE
        # Of each: its queries, its keys and its mask.
        tiles = []
        for start in range(span.start, span.end, step):
            end = min(start + step, span.end)
            oldest, skipped = kind.first_seen(start), self._first_block * kv.shape[3]
            mask = _causal(end - start, end) if plain else _band(range(start, end), oldest, kind.window or end, kv)
            tiles.append((slice(start - span.start, end - span.start), slice(oldest - skipped, end - skipped), mask))

        def run(query: Tensor, layer: Tensor, scale: float) -> Tensor:
            # Each KV head is a batch entry, and its query heads see it through a stride of 0, so it is never repeated.
            q = query[0].transpose(0, 1).unflatten(0, (-1, kind.groups))
            k, v = read(layer).transpose(1, 2)[:, :, None].expand(-1, -1, kind.groups, -1, -1).unbind()
            parts = [
                attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, scale, kind.softcap)
                for queries, keys, mask in tiles
            ]
            return torch.cat([part.permute(2, 0, 1, 3) for part in parts]).reshape(query.shape)

        return run


def _causal(queries: int, keys: int) -> Tensor:
    """SDPA's own causal flag aligns the first query with the first key, which is wrong after a cached prefix."""
    # The constructor reserves 8 bytes for each query and key, which it never uses. So the lengths are set afterwards.
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _band(queries: range, oldest: int, window: int, kv: Tensor) -> Tensor:
    positions = torch.arange(oldest, queries.stop, device=kv.device)
    query_positions = positions[queries.start - oldest :, None]
    hidden = (positions > query_positions) | (positions <= query_positions - window)
    return kv.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
