"""A step's attention as a few batched problems, planned once and used by every layer.

Decoding sequences that share most of their blocks become one problem, so that those blocks are gathered once.
Problems of a like size are padded into one batch, so that the layers loop over sizes and not over sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

# Each query of a problem scores all its keys, so sequences join only if that wastes little.
_SHARED_SHARE = 0.75
_MOST_SHARING = 32

Ints = NDArray[np.int64]


class Span(Struct, frozen=True):
    """One sequence's part of a step: its tokens `start:end`, which are packed from `row` on."""

    row: int
    blocks: Sequence[int]
    start: int
    end: int


class _Problem(Struct, frozen=True):
    # Of each query, and of each key. A key's owner is the one query that may see it, or -1 for all.
    rows: Ints
    query_positions: Ints
    slots: Ints
    key_positions: Ints
    owners: Ints


@dataclass(slots=True)
class Batch:
    """Problems padded to one shape. A slice stands for indexes that need no gathering."""

    size: int
    rows: Tensor | slice
    slots: Tensor | slice
    # Where padding is in the way: which results are real, and their rows.
    real: tuple[Tensor, Tensor] | None
    # For one sequence that is mostly new, its cached tokens. SDPA's causal flag halves the work but aligns top-left,
    # so it serves with that many blank queries in front.
    blank_queries: int | None
    longest: int
    _distance: Tensor
    # It is the step's only problem, so its rows are the step's own.
    whole: bool = False
    _masks: dict[int | None, Tensor | None] = field(default_factory=dict)

    def mask(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor | None:
        """To add to the scores. Built once a step, and shared by the layers."""
        if window not in self._masks:
            hidden = (self._distance < 0) | (self._distance >= (window or self.longest))
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask.repeat(1, groups, 1)[:, None]
        return self._masks[window]

    def sees_all(self, window: int | None) -> bool:
        return self._distance.shape[:2] == (1, 1) and self.longest <= (window or self.longest)


@dataclass(slots=True)
class StepPlan:
    # Each layer's keys and then its values: slot (block × block size + offset), KV head, head size.
    pools: Sequence[Tensor]
    # Where each packed token's key and value go.
    write_slots: Tensor
    batches: list[Batch]
    layers_run: int = 0


def plan_step(kv: Tensor, spans: Sequence[Span]) -> StepPlan:
    """`kv` is the pool, with its blocks and their offsets as two dimensions."""
    size, device = kv.shape[3], kv.device
    slots = [(np.asarray(span.blocks)[:, None] * size + np.arange(size)).ravel()[: span.end] for span in spans]
    by_shape: dict[tuple[int, int], list[_Problem]] = {}
    for members, shared_blocks in _sharing(spans):
        problem = _problem([spans[at] for at in members], [slots[at] for at in members], shared_blocks * size)
        shape = ((len(problem.rows) - 1).bit_length(), (len(problem.slots) - 1).bit_length())
        by_shape.setdefault(shape, []).append(problem)
    written = np.concatenate([own[span.start :] for own, span in zip(slots, spans, strict=True)])
    batches = [_batch(problems, device) for problems in by_shape.values()]
    batches[0].whole = len(batches) == batches[0].size == 1
    return StepPlan(kv.flatten(2, 3).flatten(0, 1).unbind(), torch.from_numpy(written).to(device), batches)


def _sharing(spans: Sequence[Span]) -> Iterator[tuple[list[int], int]]:
    """The spans of each problem, and how many leading blocks they all have."""
    yield from (([at], 0) for at, span in enumerate(spans) if span.end - span.start > 1)
    decoding = (at for at, span in enumerate(spans) if span.end - span.start == 1)
    members: list[int] = []
    shared = longest = 0
    for at in sorted(decoding, key=lambda at: list(spans[at].blocks)):
        # A last block is still being written, and is never shared.
        blocks = spans[at].blocks[:-1]
        pairs = zip(spans[members[0]].blocks[:shared], blocks, strict=False) if members else ()
        common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if common and common >= _SHARED_SHARE * max(longest, len(blocks)) and len(members) < _MOST_SHARING:
            members, shared, longest = [*members, at], common, max(longest, len(blocks))
        else:
            yield from [(sorted(members), shared)] if members else ()
            members, shared, longest = [at], len(blocks), len(blocks)
    yield from [(sorted(members), shared)] if members else ()


def _problem(spans: Sequence[Span], slots: Sequence[Ints], shared: int) -> _Problem:
    if len(spans) == 1:
        [span], positions = spans, np.arange(spans[0].end)
        rows = np.arange(span.row, span.row + span.end - span.start)
        return _Problem(rows, positions[span.start :], slots[0], positions, np.full(span.end, -1))
    return _Problem(
        np.array([span.row for span in spans]),
        np.array([span.start for span in spans]),
        np.concatenate([slots[0][:shared], *(own[shared:] for own in slots)]),
        np.concatenate([np.arange(shared), *(np.arange(shared, span.end) for span in spans)]),
        np.repeat(np.arange(-1, len(spans)), [shared, *(span.end - shared for span in spans)]),
    )


def _batch(problems: Sequence[_Problem], device: torch.device) -> Batch:
    def padded(name: str, fill: int | None = None) -> Ints:
        """With its last value, unless another is given: a real slot, so that no stray NaN is read."""
        parts = [getattr(problem, name) for problem in problems]
        table = np.empty((len(parts), max(map(len, parts))), np.int64)
        for line, part in zip(table, parts, strict=True):
            line[: len(part)], line[len(part) :] = part, part[-1] if fill is None else fill
        return table

    def on_device(values: Ints) -> Tensor:
        return torch.from_numpy(values).to(device)

    def index(values: Ints) -> Tensor | slice:
        flat = values.ravel()
        return slice(int(flat[0]), int(flat[-1]) + 1) if (np.diff(flat) == 1).all() else on_device(flat)

    rows, queries = padded("rows"), padded("query_positions")
    real = np.arange(rows.shape[1]) < np.array([len(problem.rows) for problem in problems])[:, None]
    asker = on_device(np.minimum(np.arange(rows.shape[1]), real.sum(1, keepdims=True) - 1))[:, :, None]
    owners = on_device(padded("owners", -2))[:, None]
    distance = on_device(queries)[:, :, None].int() - on_device(padded("key_positions"))[:, None].int()
    cached = int(queries[0, 0])
    return Batch(
        size=len(problems),
        rows=index(rows),
        slots=index(padded("slots")),
        real=None if real.all() else (on_device(np.flatnonzero(real)), on_device(rows[real])),
        blank_queries=cached
        if len(problems) == 1 and (problems[0].owners == -1).all() and cached < rows.size
        else None,
        longest=int(queries.max()) + 1,
        _distance=distance.masked_fill_((owners != -1) & (owners != asker), -1),
    )
