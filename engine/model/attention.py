"""Paged attention, as a function that stock transformers models call in each layer.

A step's sequences are packed end to end in a batch of one. transformers builds no mask for an attention
function of our own, so causality, sequence boundaries and sliding windows are all decided by the step's plan.
"""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from engine.errors import UserError
from engine.model.kernels import LayerKind, select
from engine.model.plan import StepPlan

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
    keys, values = step_plan.kv[module.layer_idx].unbind()
    # Write the whole step before any read: a sequence may have hit blocks that another is computing now.
    keys.flatten(0, 1).index_copy_(0, step_plan.write_slots, key[0].transpose(0, 1))
    values.flatten(0, 1).index_copy_(0, step_plan.write_slots, value[0].transpose(0, 1))
    step_plan.layers_run += 1

    queries = query[0].transpose(0, 1)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    output = queries.new_empty(queries.shape)
    for part in step_plan.attentions(LayerKind(query.shape[1] // key.shape[1], sliding_window, softcap)):
        output[part.rows] = part.attend(select(queries, part.rows), keys, values, scale)
    return output[None], None


AttentionInterface.register(ATTENTION_NAME, paged_attention)
