"""The real engine, with the instruments that a lesson needs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import blocks_for
from engine.commands import Submit
from engine.config import EngineConfig, SamplingParams
from engine.text.chat import Chat
from engine.timing import prefix_for_clear_hit
from inspector.lessons.broken import BreakableEngine, shifted
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Box, Chain, Look, chain_of, token_texts
from inspector.lessons.runners import NoModel, ObservedModel
from inspector.lessons.texts import FILLER
from inspector.logs.request import Request
from inspector.prompts.encoder import Encoder
from inspector.view.prompts import PromptView
from inspector.view.timeline import Timeline

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner

# A timed prompt leaves this many tokens of the context for its question and its reply.
_AFTER_PREFIX = 64


class Run(Struct, frozen=True):
    """A request that has ended."""

    id: int
    tokens: Sequence[int]
    salt: str | None
    cached_tokens: int
    ttft_ms: float
    reply: str
    # Its prompt's full blocks and their keys.
    blocks: Sequence[int]
    keys: Sequence[bytes]
    # The logits of its reply's first token.
    logits: Any

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def computed_tokens(self) -> int:
        return self.num_tokens - self.cached_tokens


class Lab:
    def __init__(
        self,
        lesson: Lesson,
        config: EngineConfig,
        encoder: Encoder,
        runner: "ModelRunner | None" = None,
        publish: Callable[[ev.Batch], None] = lambda _: None,
    ) -> None:
        self._encoder, self._runner, self._publish = encoder, runner, publish
        self._timeline, self._pace = Timeline(), config.min_decode_seconds
        self.view, self.tokenizer, self.block_size = self._timeline.live, encoder.tokenizer, lesson.block_size
        # For a lesson that shows time: how long its prefix must be here, and what to add if it cannot be that long.
        self._prefix_tokens, self.timing_caveat, num_blocks = 0, "", lesson.num_blocks
        if runner and lesson.computed_on_a_hit:
            longest = runner.info.context_length - _AFTER_PREFIX
            needed = prefix_for_clear_hit(runner.info, lesson.computed_on_a_hit)
            if needed is None or needed > longest:
                self.timing_caveat = (
                    f" Here a hit is not clearly faster: {runner.info.device} computes even the model's whole context, "
                    f"{runner.info.context_length:,} tokens, too quickly."
                )
            self._prefix_tokens = min(needed or longest, longest)
            # Room for two such prompts.
            num_blocks = max(num_blocks, 2 * blocks_for(self._prefix_tokens + _AFTER_PREFIX, self.block_size))
        config = replace(config, num_blocks=num_blocks, block_size=self.block_size)
        self._model = ObservedModel(runner, config) if runner else NoModel(self.tokenizer, config)
        # What one step leaves for the next.
        self.kept: dict[str, Any] = {}
        self._was_broken = self._is_handed_over = False
        self.engine = BreakableEngine(config, self._model, self.tokenizer, self._fold)

    def lengthened(self, text: str) -> str:
        """With enough filler after it that a hit on it is clearly faster on this device."""
        missing = max(self._prefix_tokens - len(self.text(text)), 0)
        return text + self.tokenizer.decode(list(islice(cycle(self.text(FILLER)), missing)))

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
        if prompt.cached_tokens is None or prompt.ttft_ms is None:
            raise RuntimeError(prompt.message)
        blocks = list(prompt.table[: len(tokens) // self.block_size])
        keys = [content.key for at in blocks if (content := self.view.pool.blocks[at].content)]
        logits = self._model.logits
        return Run(request, tokens, salt, prompt.cached_tokens, prompt.ttft_ms, prompt.reply, blocks, keys, logits)

    def kv(self, run: Run) -> Any:
        """A copy, to take before its blocks are used again: layer, key or value, block, token, and so on."""
        return self._model.kv(list(run.blocks))

    def box(self, name: str, tokens: Sequence[int], look: Look = Look.UNKNOWN, outcome: str = "?") -> Box:
        return Box(name, token_texts(self.tokenizer, tokens), look, outcome)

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
        with shifted(self._runner, by) if self._runner else nullcontext():
            yield

    @contextmanager
    def keys_unchained(self) -> Iterator[None]:
        self._was_broken = True
        with self.engine.unchained():
            yield

    def hand_over(self) -> BreakableEngine:
        """For the learner's own prompts, which must not hit what a lesson broke."""
        self._is_handed_over = True
        if self._was_broken:
            self.clear()
        return self.engine

    def _fold(self, batch: ev.Batch) -> None:
        if not self._is_handed_over:
            self._timeline.add(batch)
        self._publish(batch)


def rehearse(lesson: Lesson, encoder: Encoder) -> list[Result]:
    """Runs a lesson with no model. Of its results, use only the pictures to predict from."""
    lab = Lab(lesson, EngineConfig(), encoder)
    return [step.run(lab) for step in lesson.steps]
