"""A step's attention, planned once and used by every layer. The runner makes a plan, and `attention` follows it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.model.decode import plan_decodes
from engine.model.kernels import LayerKind, PlannedAttention, Span
from engine.model.prefill import Prefill

DecodePlanner = Callable[[Sequence[Span], LayerKind, Tensor], Sequence[PlannedAttention]]


class StepPlan:
    def __init__(self, kv: Tensor, spans: Sequence[Span], plan_batch: DecodePlanner = plan_decodes) -> None:
        """`kv` is the pool: layer, keys or values, block, slot, KV head, head size.

        `plan_batch` is used when several sequences decode.
        """
        self.kv, self._spans, self._plan_batch = kv, spans, plan_batch
        size = kv.shape[3]
        slots = [span.blocks[at // size] * size + at % size for span in spans for at in range(span.start, span.end)]
        # Where each packed token's key and value go.
        self.write_slots = torch.tensor(slots, device=kv.device)
        self.layers_run = 0
        self._attentions: dict[LayerKind, list[PlannedAttention]] = {}

    def clear_new_blocks(self) -> None:
        """Decoding reads whole blocks. A mask hides their unused slots, but not a NaN that an earlier owner left."""
        size = self.kv.shape[3]
        begun = [span.blocks[-1] for span in self._spans if 0 < span.end % size <= span.end - span.start]
        if begun:
            self.kv.index_fill_(2, torch.tensor(begun, device=self.kv.device), 0)

    def attentions(self, kind: LayerKind) -> list[PlannedAttention]:
        """Together they serve each of the step's tokens."""
        if kind not in self._attentions:
            decoding = [span for span in self._spans if span.end - span.start == 1]
            plan = self._plan_batch if len(decoding) > 1 else plan_decodes
            prefills = (Prefill(span, kind, self.kv) for span in self._spans if span.end - span.start > 1)
            self._attentions[kind] = [*prefills, *plan(decoding, kind, self.kv)]
        return self._attentions[kind]
