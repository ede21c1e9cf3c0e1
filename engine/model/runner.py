"""Runs a stock transformers model over one preallocated, paged KV tensor."""

from collections.abc import Sequence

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
from engine.model.attention import AttendLayer, follow
from engine.model.decode import batch_blocks
from engine.model.device import TUNINGS, free_memory, release_memory
from engine.model.few_rows import swap_linears
from engine.model.flex import COMPILERS
from engine.model.inputs import Inputs
from engine.model.kernels import LayerKind, Span, chosen_backends
from engine.model.plan import Planner, StepPlan, begun_blocks
from engine.model.recording import Recording, record
from engine.model.sampler import Draw, checked_tokens, choose, draws_for, packed
from engine.model.warm_up import largest_steps, usual_steps, with_timings
from engine.scheduler import Chunk
from engine.timing import demo_stretch

# The share of free memory that a pool may take: when we chose its size, and when the user did.
_FITTED_SHARE = 0.5
_GREATEST_SHARE = 0.9


class ModelRunner:
    """Call `start` before the first step."""

    kv: Tensor
    _inputs: Inputs
    _planner: Planner

    def __init__(self, model: PreTrainedModel, config: EngineConfig) -> None:
        self._model, self._config = model, config
        self._tuning = TUNINGS[model.device.type]
        # The model's pass over each number of decoding rows that it has seen.
        self._recordings: dict[int, Recording | None] = {}
        # A packed step has no padding, and GPT-2 would wait for the device to look for some.
        model.config.pad_token_id = None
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
        self._fit_pool()
        if self.info.num_blocks < wanted and not self._config.fit_memory:
            way_out = _smaller_pool(self._config, self.info.num_blocks, self._block_bytes)
            raise UserError(f"With a pool of {wanted:,} blocks, {self.info.device} runs out of memory. {way_out}")
        if self._config.demo_prefix and (times := demo_stretch(self.info, self._config.demo_prefix) or 1) > 1:
            self.info = replace(self.info, num_blocks=times * self.info.num_blocks)
            self._fit_pool()

    @torch.inference_mode()
    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        draws = draws_for([chunk.sequence for chunk in chunks if chunk.samples])
        return checked_tokens(self.forward(chunks, draws), draws, self._inputs.buffer)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk[Generation]], draws: Sequence[Draw] = ()) -> Tensor:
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
        return self.call(tokens, positions, last_rows, spans, draws)

    def call(
        self, tokens: list[int], positions: list[int], last_rows: list[int], spans: list[Span], draws: Sequence[Draw]
    ) -> Tensor:
        """The `draws` go along in the step's one copy, so that the sampler does not wait to send them."""
        inputs = self._inputs
        inputs.begin(packed(draws, room=self._config.max_running))
        plan = self._planner.plan(tokens, positions, last_rows, spans, self.kv, inputs)
        begun = inputs.add(begun_blocks(spans, self.kv.shape[3]))
        inputs.send()
        if begun.stop > begun.start:
            self.kv.index_fill_(2, inputs.buffer[begun], 0)
        if self._tuning.is_gpu:
            # torch chooses among its kernels by the current device, which need not be the model's.
            with torch.accelerator.device_index(self.kv.device.index), chosen_backends():
                return self.execute(plan)[: len(last_rows)]
        return self.execute(plan)

    def execute(self, plan: StepPlan) -> Tensor:
        """All of a step's work on the device. When every sequence decodes, it compiles as one graph."""
        buffer = self._inputs.buffer
        tokens, positions, write_slots = buffer[plan.tokens].view(3, 1, -1).unbind()
        inputs = tokens, positions, follow(plan, write_slots[0], buffer, self.kv)
        if plan.last_rows is not None:
            return self._logits(*inputs, buffer[plan.last_rows])
        if recording := self._recordings.get(tokens.shape[1]):
            return recording.replay(*inputs)
        logits, self._recordings[tokens.shape[1]] = record(self._logits, *inputs)
        return logits

    def _logits(
        self, tokens: Tensor, positions: Tensor, attend_layer: AttendLayer, last_rows: Tensor | int = 0
    ) -> Tensor:
        output = self._model(
            tokens, position_ids=positions, logits_to_keep=last_rows, use_cache=False, attend_layer=attend_layer
        )
        logits: Tensor = output.logits[0]
        return logits

    def _layer_kinds(self) -> list[LayerKind]:
        """From a pass that attends to nothing, as only a model's own code says how each of its layers attends."""
        kinds: list[LayerKind] = []

        def note(_layer: int, kind: LayerKind, query: Tensor, *_: object) -> Tensor:
            kinds.append(kind)
            return query

        zero = self._inputs.buffer.new_zeros(1, 1)
        self._logits(zero, zero, note)
        if len(kinds) != self._num_layers:
            raise UserError(
                f"Only {len(kinds)} of the model's {self._num_layers} layers used the paged cache, so its "
                "logits would be wrong. Pass another --model."
            )
        return list(dict.fromkeys(kinds))

    def _fit_pool(self) -> None:
        while not self._try_pool():
            self.kv = torch.empty(0)
            release_memory(self._model.device)
            if self.info.num_blocks == 1:
                raise UserError(
                    f"The weights fit on {self.info.device}, but leave no memory for a step. Pass a smaller --model."
                )
            self.info = replace(self.info, num_blocks=self.info.num_blocks * 3 // 4)

    @torch.inference_mode()
    def _try_pool(self) -> bool:
        """Whether there was memory for the pool, and for the warm-up beside it."""
        model, config = self._model, self._config
        try:
            self._inputs = Inputs(model.device)
            self._planner = Planner(self._layer_kinds(), self._tuning, config.max_running, config.attention == "flex")
            shape = (self._num_layers, 2, self.info.num_blocks, *self._block_shape)
            self.kv = torch.zeros(shape, dtype=model.dtype, device=model.device)
            self._warm_up()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                way_out = "Try another --device or --dtype."
                if self._config.attention == "flex":
                    way_out = f"Leave out --attention flex, which needs {COMPILERS[model.device.type]}."
                cause = first_line(error).rstrip(".")
                raise UserError(
                    f"The model cannot run on {self.info.device} in {self.info.dtype}: {cause}. {way_out}"
                ) from error
            return False
        return True

    def _warm_up(self) -> None:
        steps = usual_steps(self.info, self._config)
        if self._tuning.is_gpu:
            steps += largest_steps(self.info, self._config, batch_blocks(self.kv, self._tuning))
        for spans in steps:
            self._try_step(spans, [Draw(row, 1.0, 0.9, key=row) for row in range(len(spans))])
        self.info = with_timings(self.info, self._config.max_batch_tokens, self._try_step)

    def _try_step(self, spans: list[Span], draws: Sequence[Draw] = ()) -> None:
        positions = [position for span in spans for position in range(span.start, span.end)]
        last_rows = [span.row + span.end - span.start - 1 for span in spans]
        choose(self.call([0] * len(positions), positions, last_rows, spans, draws), draws, self._inputs.buffer).tolist()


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
