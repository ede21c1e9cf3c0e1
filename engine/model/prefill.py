"""Attention for one sequence with several new tokens. No mask ever has the size of queries by context."""

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from engine.model.kernels import Index, LayerKind, Span, additive, attend, select, to_index

# Queries in one call, where a mask has to exist. Each call skips the keys after its last query and before its window.
_TILE = 256


class _Tile(Struct, frozen=True):
    queries: slice
    keys: slice
    mask: Tensor


class Prefill:
    def __init__(self, span: Span, kind: LayerKind, kv: Tensor) -> None:
        size = kv.shape[3]
        first_block = kind.first_seen(span.start) // size
        self.rows: Index = slice(span.row, span.row + span.end - span.start)
        self._blocks = to_index(span.blocks[first_block:], kv.device)
        self._softcap = kind.softcap
        self._tiles = []
        plain = kind.softcap is None and not kind.first_seen(span.end - 1)
        step = span.end - span.start if plain and has_causal_kernel(kv.device) else _TILE
        for start in range(span.start, span.end, step):
            end = min(start + step, span.end)
            oldest, skipped = kind.first_seen(start), first_block * size
            mask = _causal(end - start, end) if plain else _band(range(start, end), oldest, kind.window or end, kv)
            queries = slice(start - span.start, end - span.start)
            self._tiles.append(_Tile(queries, slice(oldest - skipped, end - skipped), mask))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        # Each KV head is a batch entry, and its query heads see it through a stride of 0, so it is never repeated.
        q = query.transpose(0, 1).unflatten(0, (keys.shape[2], -1))
        k, v = (
            select(pool, self._blocks).flatten(0, 1).transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1)
            for pool in (keys, values)
        )
        parts = [
            attend(q[:, :, tile.queries], k[:, :, tile.keys], v[:, :, tile.keys], tile.mask, scale, self._softcap)
            for tile in self._tiles
        ]
        return torch.cat([part.permute(2, 0, 1, 3) for part in parts]).flatten(1, 2)


def has_causal_kernel(device: torch.device) -> bool:
    """Whether torch attends under `causal_lower_right` without a mask. Elsewhere it builds one for each call."""
    return device.type == "cuda"


def _causal(queries: int, keys: int) -> Tensor:
    """SDPA's own causal flag aligns the first query with the first key, which is wrong after a cached prefix."""
    # The constructor reserves 8 bytes for each query and key, which it never uses. So the lengths are set afterwards.
    bias = causal_lower_right(0, 0)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _band(queries: range, oldest: int, window: int, kv: Tensor) -> Tensor:
    positions = torch.arange(oldest, queries.stop, device=kv.device)
    query_positions = positions[queries.start - oldest :, None]
    return additive((positions > query_positions) | (positions <= query_positions - window), kv.dtype)
