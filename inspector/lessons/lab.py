"""The real engine, with the instruments that a lesson needs. It lives in the engine's process."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.commands import Submit
from engine.config import EngineConfig, SamplingParams
from engine.generation import Generation
from engine.scheduler import Chunk
from engine.text.chat import Chat
from inspector.lessons.broken import BreakableEngine, shifted
from inspector.lessons.picture import Chain, chain_of
from inspector.logs.request import Request
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.view.prompts import PromptView
from inspector.view.timeline import Timeline

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner


class Run(Struct, frozen=True):
    """A request that has ended."""

    id: int
    tokens: Sequence[int]
    salt: str | None
    cached_tokens: int
    ttft_ms: float
    reply: str
    # Its prompt's full blocks and their keys, and a copy of their KV: layer, key or value, block, and so on.
    blocks: Sequence[int]
    keys: Sequence[bytes]
    kv: Any
    # The logits of its reply's first token.
    logits: Any

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def computed_tokens(self) -> int:
        return self.num_tokens - self.cached_tokens


class _LogitKeeper:
    """A runner that keeps each request's first logits."""

    def __init__(self, runner: "ModelRunner", config: EngineConfig) -> None:
        # Each lesson cuts the one KV tensor into blocks of its own size.
        runner.kv = runner.kv.flatten(2, 3).unflatten(2, (-1, config.block_size))
        self.info = replace(runner.info, num_blocks=config.num_blocks, block_size=config.block_size)
        self.vocab_size, self.eos_token_ids = runner.vocab_size, runner.eos_token_ids
        self.logits: dict[int, Any] | None = {}
        self._runner = runner

    def run(self, chunks: list[Chunk[Generation]]) -> list[int]:
        # Here, so that listing the lessons loads no torch.
        from engine.model.sampler import sample

        logits, sequences = self._runner.forward(chunks), [chunk.sequence for chunk in chunks if chunk.samples]
        if self.logits is not None:
            self.logits |= {s.id: row.clone() for s, row in zip(sequences, logits, strict=True) if not s.output}
        return sample(logits.clone(), sequences)


class Lab:
    def __init__(self, config: EngineConfig, runner: "ModelRunner", publish: Callable[[ev.Batch], None]) -> None:
        self._encoder = Encoder(TextOptions(config.model))
        self._timeline, self._publish, self._pace = Timeline(), publish, config.min_decode_seconds
        self._runner, self._keeper = runner, _LogitKeeper(runner, config)
        self.view = self._timeline.live
        self.tokenizer = self._encoder.tokenizer
        self.block_size = config.block_size
        self.engine = BreakableEngine(config, self._keeper, self.tokenizer, self._fold)
        # What one step leaves for the next.
        self.kept: dict[str, Any] = {}
        self._was_broken = False

    def chat(self, system: str, question: str) -> list[int]:
        messages = ({"role": "system", "content": system}, {"role": "user", "content": question})
        return list(self._encoder.encode(Request(Chat(messages))).ids)

    def text(self, text: str, blocks: float | None = None) -> list[int]:
        """Its tokens. With `blocks`, they are cut to exactly that many blocks."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        length = len(tokens) if blocks is None else round(blocks * self.block_size)
        if length > len(tokens):
            raise ValueError(f"The text has {len(tokens)} tokens, and the lesson needs {length}.")
        return tokens[:length]

    def start(self, tokens: Sequence[int], salt: str | None = None, **sampling: Any) -> int:
        request = self.view.num_prompts + 1
        self.engine.submit(Submit(request, tuple(tokens), salt, SamplingParams(**{"max_tokens": 1, **sampling})))
        self.engine.flush()
        return request

    def step(self, times: int = 1) -> None:
        for _ in range(times):
            # So that a person can follow a reply on a fast device. A first token never waits.
            if self.engine.busy and self.engine.only_decoding:
                time.sleep(self._pace)
            self.engine.step()

    def run(self, tokens: Sequence[int], salt: str | None = None, **sampling: Any) -> Run:
        request = self.start(tokens, salt, **sampling)
        while self.prompt(request).active:
            self.step()
        prompt = self.prompt(request)
        if prompt.cached_tokens is None or prompt.ttft_ms is None or self._keeper.logits is None:
            raise RuntimeError(prompt.message)
        blocks = list(prompt.table[: len(tokens) // self.block_size])
        keys = [content.key for at in blocks if (content := self.view.pool.blocks[at].content)]
        kv, logits = self._runner.kv[:, :, blocks], self._keeper.logits.pop(request)
        return Run(request, tokens, salt, prompt.cached_tokens, prompt.ttft_ms, prompt.reply, blocks, keys, kv, logits)

    def chain(self, name: str, run: Run) -> Chain:
        """A run as the picture shows it."""
        return chain_of(name, self.tokenizer, self.block_size, run.tokens, run.keys, run.cached_tokens, run.salt)

    def prompt(self, request: int) -> PromptView:
        return self.view.prompts[request]

    def refcount(self, block: int) -> int:
        return len(self.view.pool.blocks[block].holders)

    def clear(self) -> None:
        self.engine.pool.clear()
        self.engine.flush()

    @contextmanager
    def positions_shifted(self, by: int) -> Iterator[None]:
        self._was_broken = True
        with shifted(self._runner, by):
            yield

    @contextmanager
    def keys_unchained(self) -> Iterator[None]:
        self._was_broken = True
        with self.engine.unchained():
            yield

    def hand_over(self) -> BreakableEngine:
        """For the learner's own prompts, which must not hit what a lesson broke."""
        self._keeper.logits = None
        if self._was_broken:
            self.clear()
        return self.engine

    def _fold(self, batch: ev.Batch) -> None:
        if self._keeper.logits is not None:
            self._timeline.add(batch)
        self._publish(batch)
