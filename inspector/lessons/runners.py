"""What a lesson's engine runs on: the model, with its KV and logits kept for comparing, or no model at all."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from engine import events as ev
from engine.config import EngineConfig
from engine.generation import Generation
from engine.scheduler import Chunk
from engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner


class ObservedModel:
    def __init__(self, runner: "ModelRunner", config: EngineConfig) -> None:
        # Each lesson has a pool of its own shape.
        layers, pair, _, _, *token = runner.kv.shape
        runner.kv = runner.kv.new_zeros(layers, pair, config.num_blocks, config.block_size, *token)
        self.info = replace(runner.info, num_blocks=config.num_blocks, block_size=config.block_size)
        self.vocab_size, self.eos_token_ids = runner.vocab_size, runner.eos_token_ids
        # Of the latest reply's first token.
        self.logits: Any = None
        self._runner = runner

    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        # Here, so that only the engine's process loads torch.
        from engine.model.sampler import sample

        logits, sequences = self._runner.forward(chunks), [chunk.sequence for chunk in chunks if chunk.samples]
        if sequences and not sequences[-1].output:
            self.logits = logits[-1].cpu().numpy()
        return sample(logits.clone(), sequences)

    def kv(self, blocks: list[int]) -> Any:
        return self._runner.kv[:, :, blocks].cpu().numpy()


class NoModel:
    """Its replies are empty and its numbers are zeros. Keys, hits and evictions do not depend on those."""

    def __init__(self, tokenizer: Tokenizer, config: EngineConfig) -> None:
        pool_tokens = config.num_blocks * config.block_size
        self.info = ev.Ready(config.model, "cpu", config.dtype, config.block_size, config.num_blocks, pool_tokens)
        self.vocab_size, self.eos_token_ids = sys.maxsize, tokenizer.eos_token_ids
        self.logits = np.zeros(1)

    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        return [min(self.eos_token_ids) for chunk in chunks if chunk.samples]

    def kv(self, blocks: list[int]) -> Any:
        return np.zeros((1, 2, len(blocks), self.info.block_size, 1))
