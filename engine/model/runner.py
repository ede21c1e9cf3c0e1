"""Runs a stock transformers model over one preallocated, paged KV tensor."""

from collections.abc import Sequence
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedModel

from engine import events as ev
from engine.config import EngineConfig
from engine.errors import UserError, first_line, is_out_of_memory
from engine.generation import Generation
from engine.kv_config import shape_of
from engine.kv_shape import Attention, Precision
from engine.model.decode import plan_decodes
from engine.model.device import free_memory
from engine.model.few_rows import swap_linears
from engine.model.flex import plan_flex
from engine.model.kernels import Span, chosen_backends
from engine.model.plan import DecodePlanner, StepPlan
from engine.model.sampler import Draw, choose, sample
from engine.model.warm_up import warm_up_steps, with_timings
from engine.scheduler import Chunk

# The share of free memory that a pool may take: when we chose its size, and when the user did.
_FITTED_SHARE = 0.5
_GREATEST_SHARE = 0.9


class ModelRunner:
    """Call `start` before the first step."""

    kv: Tensor

    def __init__(self, model: PreTrainedModel, config: EngineConfig) -> None:
        self._model, self._config = model, config
        # A packed step has no padding, and GPT-2 would wait for the device to look for some.
        model.config.pad_token_id = None
        self._plan_batch: DecodePlanner = plan_decodes
        if config.attention == "flex":
            self._plan_batch = partial(plan_flex, batch_size=config.max_running)
        if model.device.type == "cpu" and model.dtype == torch.float32:
            swap_linears(model)
        # Every layer has a place in every block, also one that reads only a window.
        layers = shape_of(model.config).layers
        shape = layers[0]
        assert isinstance(shape, Attention)
        block_bytes = len(layers) * config.block_size * shape.token_bytes(Precision(kv_bytes=model.dtype.itemsize))
        num_blocks = _pool_size(config, block_bytes, free_memory(model.device))
        self._block_bytes = block_bytes
        self._num_layers, self._block_shape = len(layers), (config.block_size, shape.kv_heads, shape.head_size)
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

    def start(self) -> None:
        """Allocate the pool and warm up. Free memory is an estimate, so this finds out by trying what really fits."""
        wanted = self.info.num_blocks
        while not self._try_pool():
            if self.info.num_blocks == 1:
                raise UserError(
                    f"The weights fit on {self.info.device}, but leave no memory for a step. Pass a smaller --model."
                )
            self.info = replace(self.info, num_blocks=self.info.num_blocks * 3 // 4)
        if self.info.num_blocks < wanted and not self._config.fit_memory:
            way_out = _smaller_pool(self._config, self.info.num_blocks, self._block_bytes)
            raise UserError(f"With a pool of {wanted:,} blocks, {self.info.device} runs out of memory. {way_out}")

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
        return self.call(tokens, positions, last_rows, spans)

    def call(self, tokens: list[int], positions: list[int], last_rows: list[int], spans: list[Span]) -> Tensor:
        plan = StepPlan(self.kv, spans, self._plan_batch)
        plan.clear_new_blocks()
        # torch chooses among its kernels by the current device, which need not be the model's.
        with torch.accelerator.device_index(self.kv.device.index), chosen_backends():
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

    def _try_pool(self) -> bool:
        """Whether there was memory for the pool, and for the warm-up beside it."""
        # An earlier try's pool goes first.
        self.kv = torch.empty(0, dtype=self._model.dtype, device=self._model.device)
        try:
            self.kv = self.kv.new_zeros(self._num_layers, 2, self.info.num_blocks, *self._block_shape)
            self._warm_up()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                way_out = "Try another --device or --dtype."
                if self._config.attention == "flex":
                    way_out = "Leave out --attention flex, which needs a working C++ compiler."
                cause = first_line(error).rstrip(".")
                raise UserError(
                    f"The model cannot run on {self.info.device} in {self.info.dtype}: {cause}. {way_out}"
                ) from error
            return False
        return True

    @torch.inference_mode()
    def _warm_up(self) -> None:
        for spans in warm_up_steps(self.info, self._config.max_batch_tokens, self._config.max_running):
            self._try_step(spans, [Draw(row, 1.0, 0.9, key=row) for row in range(len(spans))])
        self.info = with_timings(self.info, self._config.max_batch_tokens, self._try_step)

    def _try_step(self, spans: list[Span], draws: Sequence[Draw] = ()) -> None:
        positions = [position for span in spans for position in range(span.start, span.end)]
        last_rows = [span.row + span.end - span.start - 1 for span in spans]
        choose(self.call([0] * len(positions), positions, last_rows, spans), draws).tolist()

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.kv.device)


def _pool_size(config: EngineConfig, block_bytes: int, free_bytes: int) -> int:
    fitting = int(free_bytes * (_FITTED_SHARE if config.fit_memory else _GREATEST_SHARE)) // block_bytes
    wanted = config.num_blocks if config.cache_memory is None else config.cache_memory // block_bytes
    if not wanted:
        raise UserError(f"--cache-memory is too small: one block takes {block_bytes / 2**10:,.0f} KiB.")
    if wanted <= fitting or (config.fit_memory and fitting):
        return min(wanted, fitting)
    # Free memory changes from moment to moment, so the advice leaves some.
    way_out = _smaller_pool(config, fitting - fitting // 20, block_bytes)
    raise UserError(
        f"The pool needs {wanted * block_bytes / 2**30:,.1f} GiB, and {free_bytes / 2**30:,.1f} GiB is free. {way_out}"
    )


def _smaller_pool(config: EngineConfig, num_blocks: int, block_bytes: int) -> str:
    """Advice, in the option that the user sized the pool with."""
    if not num_blocks:
        return "Pass a smaller --block-size or --model."
    if config.cache_memory is None:
        return f"Pass --num-blocks {num_blocks} or less."
    return f"Pass --cache-memory {num_blocks * block_bytes / 2**20:.0f}MiB or less."
