"""A step, planned on the host before any of it runs.

A plan has only shapes, and places in the buffer of inputs. So the forward pass copies nothing in and never waits, and
steps with equal plans launch the same kernels on the same addresses.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from engine.model.decode import plan_decodes
from engine.model.device import Tuning
from engine.model.flex import FlexDecode
from engine.model.inputs import Inputs
from engine.model.kernels import LayerKind, PlannedAttention, Span, next_power_of_two
from engine.model.prefill import Prefill


class StepPlan(NamedTuple):
    # Three lines, with a column for each packed token: its id, its position, and the slot for its key and value.
    tokens: slice
    # The rows that give logits. None if all do.
    last_rows: slice | None
    # For each kind of layer. Together they serve each of the step's tokens.
    attentions: dict[LayerKind, list[PlannedAttention]]


class Planner(NamedTuple):
    kinds: Sequence[LayerKind]
    tuning: Tuning
    max_running: int
    uses_flex: bool = False

    def plan(
        self,
        tokens: list[int],
        positions: list[int],
        last_rows: list[int],
        spans: list[Span],
        kv: Tensor,
        inputs: Inputs,
    ) -> StepPlan:
        """`kv` is the pool: layer, keys or values, block, slot, KV head, head size."""
        only_decodes = len(last_rows) == len(tokens)
        if only_decodes and self.tuning.is_gpu:
            # The shortest sequence fills the batch up. It writes the same key and value again, which does no harm.
            rows = range(len(spans), min(next_power_of_two(len(spans)), self.max_running))
            short = min(spans, key=lambda span: span.end)
            tokens = tokens + [tokens[short.row]] * len(rows)
            positions = positions + [positions[short.row]] * len(rows)
            spans = spans + [Span(row, short.blocks, short.start, short.end) for row in rows]
        size = kv.shape[3]
        slots = [span.blocks[at // size] * size + at % size for span in spans for at in range(span.start, span.end)]
        return StepPlan(
            inputs.add(tokens + positions + slots),
            None if only_decodes else inputs.add(last_rows),
            {kind: self._attentions(spans, kind, kv, inputs) for kind in self.kinds},
        )

    def _attentions(self, spans: list[Span], kind: LayerKind, kv: Tensor, inputs: Inputs) -> list[PlannedAttention]:
        prefills = [Prefill(span, kind, kv, inputs, self.tuning) for span in spans if span.end - span.start > 1]
        decoding = [span for span in spans if span.end - span.start == 1]
        if decoding and self.uses_flex:
            return [*prefills, FlexDecode(decoding, kind, kv, inputs, self.max_running)]
        return [*prefills, *plan_decodes(decoding, kind, kv, inputs, self.tuning)]


def begun_blocks(spans: list[Span], size: int) -> list[int]:
    """Those that a step starts and does not fill.

    They are cleared first. Decoding reads whole blocks, and a mask does not hide a NaN that an earlier owner left.
    """
    return [span.blocks[-1] for span in spans if 0 < span.end % size <= span.end - span.start]
