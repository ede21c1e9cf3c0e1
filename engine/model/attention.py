"""Paged attention, as a function that stock transformers models call in each layer.

A step's sequences are packed end to end in a batch of one. transformers builds no mask for an attention
function of our own, so causality, sequence boundaries and sliding windows are all decided here.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from engine.errors import UserError

ATTENTION_NAME = "prefix_inspect_paged"

# Keywords that models pass along and that do not change the result. Any other might, so it is refused.
_HARMLESS = frozenset({"dropout", "position_ids", "use_cache", "output_attentions", "cache_position"})


@dataclass(slots=True)
class Span:
    """One sequence's part of a step."""

    # Its new tokens within the packed batch.
    rows: slice
    # The pool slot of each of its tokens, from position 0 to the last new one.
    slots: Tensor
    _masks: dict[int | None, Tensor | None] = field(default_factory=dict)

    def mask(self, window: int | None, groups: int) -> Tensor | None:
        """Which keys each query sees; None for all. Built once a step, and shared by the layers.

        SDPA's own causal flag aligns top-left, which is wrong once a prefix is cached.
        """
        if window not in self._masks:
            length, new = len(self.slots), self.rows.stop - self.rows.start
            if new == 1 and (window is None or length <= window):
                self._masks[window] = None
            else:
                positions = torch.arange(length, device=self.slots.device)
                distance = positions[length - new :, None] - positions
                visible = (distance >= 0) & (distance < (window or length))
                self._masks[window] = visible.repeat(groups, 1)
        return self._masks[window]


@dataclass(slots=True)
class StepPlan:
    # layer, key or value, slot (block × block size + offset), KV head, head size
    kv: Tensor
    # Where each packed token's key and value go.
    write_slots: Tensor
    spans: list[Span]
    layers_run: int = 0


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step_plan: StepPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Inputs are (1, heads, tokens, head size), keys already rotated. Returns (1, tokens, heads, head size)."""
    if unknown := [name for name, given in others.items() if name not in _HARMLESS and given is not None]:
        raise UserError(f"This model's attention takes '{unknown[0]}', which the engine does not implement.")
    keys, values = step_plan.kv[module.layer_idx]
    # Write the whole step before any read: a sequence may have hit blocks that another is computing now.
    keys.index_copy_(0, step_plan.write_slots, key[0].transpose(0, 1))
    values.index_copy_(0, step_plan.write_slots, value[0].transpose(0, 1))
    step_plan.layers_run += 1

    _, heads, tokens, head_size = query.shape
    kv_heads = key.shape[1]
    scale = head_size**-0.5 if scaling is None else scaling
    output = query.new_empty(1, tokens, heads, head_size)
    for span in step_plan.spans:
        # The heads that share a KV head become more query rows, so keys and values are never repeated.
        q = query[:, :, span.rows].reshape(1, kv_heads, -1, head_size)
        k = keys.index_select(0, span.slots).transpose(0, 1)[None]
        v = values.index_select(0, span.slots).transpose(0, 1)[None]
        attended = _attend(q, k, v, span.mask(sliding_window, heads // kv_heads), scale, softcap)
        output[0, span.rows] = attended.reshape(heads, -1, head_size).transpose(0, 1)
    return output, None


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # SDPA has no softcap.
    scores = torch.tanh(q @ k.transpose(2, 3) * (scale / softcap)) * softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


AttentionInterface.register(ATTENTION_NAME, paged_attention)
