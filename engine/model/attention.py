"""Paged attention, as a function that stock transformers models call in each layer.

A step's sequences are packed end to end in a batch of one. transformers builds no mask for an attention
function of our own, so causality, sequence boundaries and sliding windows are all decided here and in `plan`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from engine.errors import UserError
from engine.model.plan import Batch, StepPlan

ATTENTION_NAME = "prefix_inspect_paged"

# Keywords that models pass along and that do not change the result. Any other might, so it is refused.
_HARMLESS = frozenset({"dropout", "position_ids", "use_cache", "output_attentions", "cache_position"})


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
    keys, values = step_plan.pools[2 * module.layer_idx : 2 * module.layer_idx + 2]
    # Write the whole step before any read: a sequence may have hit blocks that another is computing now.
    keys.index_copy_(0, step_plan.write_slots, key[0].transpose(0, 1))
    values.index_copy_(0, step_plan.write_slots, value[0].transpose(0, 1))
    step_plan.layers_run += 1

    _, heads, tokens, head_size = query.shape
    kv_heads = key.shape[1]
    scale = head_size**-0.5 if scaling is None else scaling
    groups, output = heads // kv_heads, query.new_empty(1, tokens, heads, head_size)
    for batch in step_plan.batches:
        q = (
            query
            if batch.whole
            else query[0].transpose(0, 1)[batch.rows].unflatten(0, (batch.size, -1)).transpose(1, 2)
        )
        k, v = _gather(keys, batch), _gather(values, batch)
        blanks = batch.blank_queries
        if blanks is not None and softcap is None and batch.longest <= (sliding_window or batch.longest):
            padded = pad(q, (0, 0, blanks, 0)) if blanks else q
            attended = scaled_dot_product_attention(padded, k, v, is_causal=True, scale=scale, enable_gqa=groups > 1)
            attended = attended[:, :, blanks:]
        else:
            mask = None if batch.sees_all(sliding_window) else batch.mask(sliding_window, groups, q.dtype)
            # The heads that share a KV head become more query rows, so keys and values are never repeated.
            attended = _attend(q.reshape(batch.size, kv_heads, -1, head_size), k, v, mask, scale, softcap)
        results = attended.reshape(q.shape).transpose(1, 2)
        if batch.whole:
            return results.contiguous(), None
        if batch.real is None:
            output[0, batch.rows] = results.flatten(0, 1)
        else:
            output[0, batch.real[1]] = results.flatten(0, 1)[batch.real[0]]
    return output, None


def _gather(pool: Tensor, batch: Batch) -> Tensor:
    rows = pool[batch.slots] if isinstance(batch.slots, slice) else pool.index_select(0, batch.slots)
    return rows.view(batch.size, -1, *pool.shape[1:]).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    if softcap is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # SDPA has no softcap.
    scores = torch.tanh(q @ k.transpose(2, 3) * (scale / softcap)) * softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


AttentionInterface.register(ATTENTION_NAME, paged_attention)
