"""Attention for the sequences with one new token, on a copy of their blocks.

They attend in batches, one after another, and a batch's copy has a fixed greatest size. So the memory that a step needs
does not grow with the number of sequences. On a CPU, those that share most of their blocks copy them once.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import attrgetter, ne
from typing import NamedTuple

import torch
from torch import Tensor

from engine.model.device import Tuning
from engine.model.inputs import Index, Inputs
from engine.model.kernels import Attend, LayerKind, Span, attend, block_reader, next_power_of_two

# A group's mask has a line for each member.
_MOST_SHARING = 32


class Decode(NamedTuple):
    kind: LayerKind
    rows: Index
    blocks: Index
    # How many lists of blocks there are: one for each sequence, or one that a group shares.
    lists: int
    # Among the inputs: the first slot of its list that each query sees, and the slot after the last. Any mask rules out
    # the flash kernel, the only one that splits the keys, so a sequence on its own has None, and is cut to `seen`.
    bounds: slice | None
    seen: slice = slice(None)
    # Leading slots that every query sees too.
    shared: int = 0

    def bind(self, buffer: Tensor, kv: Tensor) -> Attend:
        read, (kv_heads, head_size) = block_reader(self.blocks, buffer, kv), kv.shape[4:]
        mask = None if self.bounds is None else self._mask(buffer[self.bounds], kv)

        def run(query: Tensor, layer: Tensor, scale: float) -> Tensor:
            k, v = read(layer)[:, self.seen].view(2, self.lists, -1, kv_heads, head_size).transpose(2, 3).unbind()
            # The heads that share a KV head become more query rows, so keys and values are read once for all of them.
            if not self.shared:
                q = query.reshape(self.lists, kv_heads, -1, head_size)
                return attend(q, k, v, mask, scale, self.kind.softcap).reshape(query.shape)
            q = query.unflatten(2, (kv_heads, -1)).transpose(1, 2)
            attended = attend(q.flatten(2, 3), k, v, mask, scale, self.kind.softcap)
            return attended.reshape(q.shape).transpose(1, 2).reshape(query.shape)

        return run

    def _mask(self, bounds: Tensor, kv: Tensor) -> Tensor:
        width = (self.blocks.stop - self.blocks.start) // self.lists * kv.shape[3]
        first, end = bounds.view(self.lists, 1, -1, 2, 1).unbind(3)
        slots = torch.arange(self.shared, width, device=kv.device)
        hidden = (slots < first) | (slots >= end)
        if not self.shared:
            return kv.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        # A group needs a line for each of its query rows.
        mask = kv.new_zeros(*hidden.shape[:3], self.kind.groups, width)
        mask[..., self.shared :].masked_fill_(hidden[:, :, :, None], -torch.inf)
        return mask.flatten(2, 3)


def plan_decodes(spans: Sequence[Span], kind: LayerKind, kv: Tensor, inputs: Inputs, tuning: Tuning) -> list[Decode]:
    size, most_blocks = kv.shape[3], batch_blocks(kv, tuning)
    planned: list[Decode] = []
    apart = [_cut_to_window(span, kind, size) for span in spans if kind.first_seen(span.start)]
    whole = [span for span in spans if not kind.first_seen(span.start)]
    for members, shared in [(whole, 0)] if tuning.is_gpu else _sharing(whole, most_blocks):
        # A group is one more call in each layer, so it has to save about as much as a batch copies.
        if 2 * (len(members) - 1) * shared >= most_blocks:
            planned.append(_together(members, shared, kind, size, inputs))
        else:
            apart += members
    apart.sort(key=lambda span: len(span.blocks), reverse=True)
    while apart:
        longest = len(apart[0].blocks)
        # On a GPU, a batch keeps its shape from step to step until its longest sequence has doubled.
        width = next_power_of_two(longest) if tuning.is_gpu else longest
        taken = max(most_blocks // width, 1)
        planned.append(_side_by_side(apart[:taken], width, kind, inputs))
        del apart[:taken]
    return planned


def batch_blocks(kv: Tensor, tuning: Tuning) -> int:
    """The most blocks that a batch of several sequences copies. A power of two, so that any padded width fills it."""
    return next_power_of_two(tuning.batch_bytes // (2 * kv.stride(2) * kv.itemsize) // 2 + 1)


def _cut_to_window(span: Span, kind: LayerKind, size: int) -> Span:
    """Without the blocks that lie before its window, and with positions that count from the first one left."""
    skipped = kind.first_seen(span.start) // size
    return Span(span.row, span.blocks[skipped:], span.start - skipped * size, span.end - skipped * size)


def _side_by_side(spans: list[Span], width: int, kind: LayerKind, inputs: Inputs) -> Decode:
    spans.sort(key=attrgetter("row"))
    rows = inputs.add_index([span.row for span in spans])
    if len(spans) == 1:
        seen = slice(kind.first_seen(spans[0].start), spans[0].end)
        return Decode(kind, rows, inputs.add_index(spans[0].blocks), 1, None, seen)
    blocks, bounds = list[int](), list[int]()
    for span in spans:
        blocks += span.blocks + span.blocks[-1:] * (width - len(span.blocks))
        bounds += kind.first_seen(span.start), span.end
    return Decode(kind, rows, inputs.add_index(blocks, always_listed=True), len(spans), inputs.add(bounds))


def _together(spans: list[Span], shared: int, kind: LayerKind, size: int, inputs: Inputs) -> Decode:
    """Their list has the `shared` blocks that all have, and then the private blocks of each."""
    spans.sort(key=attrgetter("row"))
    blocks, bounds = spans[0].blocks[:shared], list[int]()
    for span in spans:
        bounds += len(blocks) * size, (len(blocks) - shared) * size + span.end
        blocks += span.blocks[shared:]
    rows = inputs.add_index([span.row for span in spans])
    return Decode(kind, rows, inputs.add_index(blocks), 1, inputs.add(bounds), shared=shared * size)


def _sharing(spans: Sequence[Span], most_blocks: int) -> Iterator[tuple[list[Span], int]]:
    """The members of each group, and how many leading blocks they all have."""
    members: list[Span] = []
    prefix: list[int] = []
    total = 0
    for span in sorted(spans, key=attrgetter("blocks")):
        # A last block is still being written, and is never shared.
        blocks = span.blocks[:-1]
        common, total = _common_length(prefix, blocks), total + len(span.blocks)
        # Each query scores all the keys of its group. So half of those must be shared, unless they fit in a batch.
        if common and total - len(members) * common <= max(2 * common, most_blocks) and len(members) < _MOST_SHARING:
            members.append(span)
            del prefix[common:]
            continue
        if members:
            yield members, len(prefix)
        members, prefix, total = [span], blocks, len(span.blocks)
    if members:
        yield members, len(prefix)


def _common_length(prefix: list[int], blocks: list[int]) -> int:
    if blocks[: len(prefix)] == prefix:
        return len(prefix)
    return next(compress(count(), map(ne, prefix, blocks)), len(blocks))
