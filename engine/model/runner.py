"""Runs a stock transformers model over one preallocated, paged KV tensor."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.config import EngineConfig
from engine.errors import UserError
from engine.generation import Generation
from engine.kv_config import shape_of
from engine.kv_shape import Attention, Precision
from engine.model.device import free_memory
from engine.model.few_rows import swap_linears
from engine.model.plan import Span, StepPlan, plan_step
from engine.model.sampler import sample
from engine.scheduler import Chunk

# The share of free memory that a pool may take: when we chose its size, and when the user did.
_FITTED_SHARE = 0.5
_GREATEST_SHARE = 0.9


class ModelRunner:
    def __init__(self, model: PreTrainedModel, config: EngineConfig) -> None:
        self._model = model
        if model.device.type == "cpu" and model.dtype == torch.float32:
            swap_linears(model)
        # Every layer has a place in every block, also one that reads only a window.
        layers = shape_of(model.config).layers
        shape = layers[0]
        assert isinstance(shape, Attention)
        block_bytes = len(layers) * config.block_size * shape.token_bytes(Precision(kv_bytes=model.dtype.itemsize))
        num_blocks = _pool_size(config, block_bytes, free_memory(model.device))
        self.kv = torch.zeros(
            (len(layers), 2, num_blocks, config.block_size, shape.kv_heads, shape.head_size),
            dtype=model.dtype,
            device=model.device,
        )
        self.vocab_size: int = model.config.vocab_size
        eos = model.generation_config.eos_token_id
        self.eos_token_ids = frozenset([eos] if isinstance(eos, int) else eos or ())
        self.info = ev.Ready(
            model=config.model,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            block_size=config.block_size,
            num_blocks=num_blocks,
            context_length=model.config.max_position_embeddings,
            has_windows=any(isinstance(layer, Attention) and layer.group.window for layer in layers),
        )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        return sample(self.forward(chunks), [chunk.sequence for chunk in chunks if chunk.samples])

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk[Generation]]) -> Tensor:
        """Write the chunks' KV into the pool. Returns a row of logits for each chunk that samples."""
        tokens: list[int] = []
        positions: list[int] = []
        last_rows: list[int] = []
        spans = []
        for chunk in chunks:
            first_row = len(tokens)
            tokens += chunk.sequence.chain.token_ids[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            spans.append(Span(first_row, chunk.table.blocks, chunk.start, chunk.end))
            if chunk.samples:
                last_rows.append(len(tokens) - 1)
        return self.call(tokens, positions, last_rows, plan_step(self.kv, spans))

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Pay torch's one-time costs now, so that they are not measured as the first prompt's miss."""
        # No block has a key yet, so what this writes is never read.
        count = min(32, self.info.context_length, self.info.num_blocks * self.info.block_size)
        plan = plan_step(self.kv, [Span(0, range(blocks_for(count, self.info.block_size)), 0, count)])
        self.call([0] * count, list(range(count)), [count - 1], plan)

    def call(self, tokens: list[int], positions: list[int], last_rows: list[int], plan: StepPlan) -> Tensor:
        output = self._model(
            input_ids=self._tensor(tokens)[None],
            position_ids=self._tensor(positions)[None],
            logits_to_keep=self._tensor(last_rows),
            use_cache=False,
            step_plan=plan,
        )
        if plan.layers_run != len(self.kv):
            raise UserError(
                f"Only {plan.layers_run} of the model's {len(self.kv)} layers used the paged cache, so its "
                "logits would be wrong. Pass another --model."
            )
        logits: Tensor = output.logits[0]
        return logits

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.kv.device)


def _pool_size(config: EngineConfig, block_bytes: int, free_bytes: int) -> int:
    fitting = int(free_bytes * (_FITTED_SHARE if config.fit_memory else _GREATEST_SHARE)) // block_bytes
    wanted = config.num_blocks if config.cache_memory is None else config.cache_memory // block_bytes
    if not wanted:
        raise UserError(f"--cache-memory is too small: one block takes {block_bytes / 2**10:,.0f} KiB.")
    if wanted <= fitting or (config.fit_memory and fitting):
        return min(wanted, fitting)
    way_out = f"Pass --num-blocks {fitting} or less." if fitting else "Pass a smaller --block-size or --model."
    raise UserError(
        f"A pool of {wanted:,} blocks needs {wanted * block_bytes / 2**30:,.1f} GiB, and "
        f"{free_bytes / 2**30:,.1f} GiB is free. {way_out}"
    )
