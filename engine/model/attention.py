"""Paged attention, as a function that stock transformers models call in each layer.

A step's sequences are packed end to end in a batch of one. transformers builds no mask for an attention
function of our own, so causality, sequence boundaries and sliding windows are all decided by the step's plan.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from engine.errors import UserError
from engine.model.kernels import LayerKind
from engine.model.plan import StepPlan

ATTENTION_NAME = "prefix_inspect_paged"

# Keywords that models pass along and that do not change the result. Any other might, so it is refused.
_HARMLESS = frozenset({"dropout", "position_ids", "use_cache", "output_attentions", "cache_position"})

# Takes a layer's number and kind, its queries, keys and values, and the scale.
AttendLayer = Callable[[int, LayerKind, Tensor, Tensor, Tensor, float], Tensor]


def follow(plan: StepPlan, write_slots: Tensor, buffer: Tensor, kv: Tensor) -> AttendLayer:
    """What is the same in each layer is done here, once. With a small model, each operation's overhead counts."""
    layers = kv.unbind()
    # Each layer's keys, and then its values, in the shape in which a model gives new ones.
    pools = kv.view(-1, 1, kv.shape[2] * kv.shape[3], *kv.shape[4:]).transpose(2, 3).unbind()
    attentions = {
        kind: [(part.rows.bind(buffer), part.bind(buffer, kv)) for part in parts]
        for kind, parts in plan.attentions.items()
    }

    def attend_layer(layer: int, kind: LayerKind, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Write the whole step before any read: a sequence may have hit blocks that another is computing now.
        pools[2 * layer].index_copy_(2, write_slots, key)
        pools[2 * layer + 1].index_copy_(2, write_slots, value)
        if len(attentions[kind]) == 1:
            [(_, attend)] = attentions[kind]
            return attend(query, layers[layer], scale)
        output = query.new_empty(query.shape)
        for rows, attend in attentions[kind]:
            output[:, rows] = attend(query[:, rows], layers[layer], scale)
        return output

    return attend_layer


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend_layer: AttendLayer,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Inputs are (1, heads, tokens, head size), keys already rotated. Returns (1, tokens, heads, head size)."""
    if unknown := [name for name, given in others.items() if name not in _HARMLESS and given is not None]:
        raise UserError(f"This model's attention takes '{unknown[0]}', which the engine does not implement.")
    kind = LayerKind(query.shape[1] // key.shape[1], sliding_window, softcap)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return attend_layer(module.layer_idx, kind, query.transpose(1, 2), key, value, scale), None


AttentionInterface.register(ATTENTION_NAME, paged_attention)
