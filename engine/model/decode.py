"""Attention for the sequences with one new token, on a copy of their blocks.

Sequences that share most of their blocks form a group, so that those blocks are gathered once. Groups of a like size
are padded into one batch, so that a layer loops over sizes and not over sequences.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import attrgetter, ne

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from engine.model.kernels import LayerKind, Span, additive, attend, select, to_index

# Each query of a group scores all its keys, so sequences join only if that wastes little.
_SHARED_SHARE = 0.75
_MOST_SHARING = 32


class _SharingGroup(Struct, frozen=True):
    rows: list[int]
    # The blocks that all have, and then the private blocks of each sequence.
    blocks: list[int]
    # Of the slots in those blocks: how many leading ones every query sees, and which others each one does.
    shared: int
    private: list[slice]


class Decode:
    def __init__(self, groups: Sequence[_SharingGroup], kind: LayerKind, kv: Tensor) -> None:
        queries, blocks = max(len(group.rows) for group in groups), max(len(group.blocks) for group in groups)
        self.rows = to_index(_padded([group.rows for group in groups], queries), kv.device)
        self._blocks = to_index(_padded([group.blocks for group in groups], blocks), kv.device)
        self._size, self._kind = len(groups), kind
        # Any mask would rule out the flash kernel, so a sequence on its own is cut to what it sees.
        alone = len(groups) == queries == 1
        self._seen = groups[0].private[0] if alone else slice(None)
        self._mask = None if alone else _mask(groups, queries, blocks * kv.shape[3], kind.groups, kv)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        kv_heads, head_size = keys.shape[2:]
        # The heads that share a KV head become more query rows, so keys and values are read once for all of them.
        q = query.reshape(self._size, -1, kv_heads, self._kind.groups, head_size).transpose(1, 2)
        k, v = (
            select(pool, self._blocks).view(self._size, -1, kv_heads, head_size)[:, self._seen].transpose(1, 2)
            for pool in (keys, values)
        )
        attended = attend(q.flatten(2, 3), k, v, self._mask, scale, self._kind.softcap)
        return attended.reshape(q.shape).transpose(1, 2).reshape(query.shape)


def plan_decodes(spans: Sequence[Span], kind: LayerKind, kv: Tensor) -> list[Decode]:
    size = kv.shape[3]
    groups = [_alone(span, kind, size) for span in spans if kind.first_seen(span.start)]
    for members, shared in _sharing([span for span in spans if not kind.first_seen(span.start)]):
        groups.append(_alone(members[0], kind, size) if len(members) == 1 else _together(members, shared, size))
    by_shape: dict[tuple[int, int], list[_SharingGroup]] = {}
    for group in sorted(groups, key=attrgetter("rows")):
        shape = (len(group.rows) - 1).bit_length(), (len(group.blocks) - 1).bit_length()
        by_shape.setdefault(shape, []).append(group)
    return [Decode(alike, kind, kv) for alike in by_shape.values()]


def _sharing(spans: Sequence[Span]) -> Iterator[tuple[list[Span], int]]:
    """The members of each group, and how many leading blocks they all have."""
    members: list[Span] = []
    prefix: list[int] = []
    longest = 0
    for span in sorted(spans, key=attrgetter("blocks")):
        # A last block is still being written, and is never shared.
        blocks = span.blocks[:-1]
        common, longest = _common_length(prefix, blocks), max(longest, len(blocks))
        if common and common >= _SHARED_SHARE * longest and len(members) < _MOST_SHARING:
            members.append(span)
            del prefix[common:]
            continue
        if members:
            yield members, len(prefix)
        members, prefix, longest = [span], blocks, len(blocks)
    if members:
        yield members, len(prefix)


def _common_length(prefix: list[int], blocks: list[int]) -> int:
    if blocks[: len(prefix)] == prefix:
        return len(prefix)
    return next(compress(count(), map(ne, prefix, blocks)), len(blocks))


def _alone(span: Span, kind: LayerKind, size: int) -> _SharingGroup:
    skipped, offset = divmod(kind.first_seen(span.start), size)
    return _SharingGroup([span.row], span.blocks[skipped:], 0, [slice(offset, span.end - skipped * size)])


def _together(spans: list[Span], shared: int, size: int) -> _SharingGroup:
    spans = sorted(spans, key=attrgetter("row"))
    blocks, private = spans[0].blocks[:shared], []
    for span in spans:
        private.append(slice(len(blocks) * size, (len(blocks) - shared) * size + span.end))
        blocks += span.blocks[shared:]
    return _SharingGroup([span.row for span in spans], blocks, shared * size, private)


def _mask(groups: Sequence[_SharingGroup], queries: int, slots: int, heads: int, kv: Tensor) -> Tensor:
    """With a row for each query and each of the `heads` that share a KV head."""
    hidden = np.ones((len(groups), queries, slots), bool)
    for lines, group in zip(hidden, groups, strict=True):
        lines[:, : group.shared] = False
        for line, private in zip(lines, group.private, strict=False):
            line[private] = False
        lines[len(group.private) :] = lines[len(group.private) - 1]
    # Only the slots that some query does not see need to reach the device. With a shared prefix, those are few.
    first = int(hidden.any((0, 1)).argmax())
    mask = kv.new_zeros(len(groups), 1, queries, heads, slots)
    mask[..., first:] = additive(torch.from_numpy(hidden[:, None, :, None, first:]).to(kv.device), kv.dtype)
    return mask.flatten(2, 3)


def _padded(lists: list[list[int]], length: int) -> list[int]:
    """End to end, each filled up with its last item. A repeated query gives its result twice, which does no harm."""
    joined: list[int] = []
    for items in lists:
        joined += items + items[-1:] * (length - len(items))
    return joined
