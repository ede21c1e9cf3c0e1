"""The engine for other programs, in their own process."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, cast

import msgspec

from engine import events as ev
from engine.commands import Submit
from engine.config import EngineConfig, SamplingParams
from engine.core import Engine
from engine.defaults import DEFAULT_BLOCK_SIZE, DEFAULT_MODEL, DTYPES
from engine.errors import RequestError, check_choice, checked_count
from engine.optional import require_torch
from engine.prefix_cache import checked_ids, checked_salt
from engine.text.chat import Chat, checked_text
from engine.text.store import load_tokenizer
from engine.text.template import ChatTemplate

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str
    token_ids: tuple[int, ...]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    # Measured, from the prompt's ids to its first token.
    ttft_ms: float


class LLM:
    """A real model whose KV lives in a prefix cache. Making one imports torch. Threads take turns with it."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        block_size: int = DEFAULT_BLOCK_SIZE,
        num_blocks: int = 256,
        device: str = "auto",
        dtype: str = "auto",
    ) -> None:
        block_size, num_blocks = checked_count("block_size", block_size), checked_count("num_blocks", num_blocks)
        check_choice("dtype", dtype, DTYPES)
        require_torch()
        from engine.model.loader import load_runner

        config = EngineConfig(os.fspath(model), None, device, dtype, block_size, num_blocks)
        runner = load_runner(config)
        self._tokenizer = load_tokenizer(config.model)
        self._template: ChatTemplate | None = None
        self._events: list[ev.Event] = []
        self._requests = count(1)
        self._lock = threading.Lock()
        self._engine = Engine(config, runner, self._tokenizer, lambda batch: self._events.extend(batch.events))

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        salt: str | None = None,
    ) -> Completion:
        """`prompt` is raw text, token ids, or chat messages. Raises RequestError for one that cannot be served."""
        stops = [stop] if isinstance(stop, str) else stop or ()
        limit = 2**31 if max_tokens is None else checked_count("max_tokens", max_tokens)
        given = {"temperature": temperature, "top_p": top_p, "seed": seed, "stop": stops, "max_tokens": limit}
        try:
            sampling = msgspec.convert(given, SamplingParams)
        except msgspec.ValidationError as error:
            raise RequestError(f"The sampling parameters are unusable: {error}.") from error
        with self._lock:
            return self._generate(self._token_ids(prompt), sampling, checked_salt(salt))

    def clear_cache(self) -> None:
        with self._lock:
            self._engine.pool.clear()

    def _generate(self, ids: tuple[int, ...], sampling: SamplingParams, salt: str | None) -> Completion:
        request, engine = next(self._requests), self._engine
        try:
            engine.submit(Submit(request, ids, salt, sampling))
            while engine.busy:
                engine.step()
        except BaseException:
            # As on Ctrl-C. Blocks get their keys before their KV, so a step that was cut leaves some that are wrong.
            engine.cancel(request)
            engine.pool.clear()
            raise
        finally:
            engine.flush()
            events, self._events = self._events, []
        [finished] = (event for event in events if isinstance(event, ev.RequestFinished))
        if finished.reason != "stop" and finished.reason != "length":
            raise RequestError(finished.message)
        tokens = [event for event in events if isinstance(event, ev.TokenGenerated)]
        return Completion(
            text="".join(token.text for token in tokens),
            token_ids=tuple(token.token_id for token in tokens),
            finish_reason=finished.reason,
            prompt_tokens=len(ids),
            cached_tokens=next(event.cached_tokens for event in events if isinstance(event, ev.RequestAdmitted)),
            ttft_ms=tokens[0].elapsed_ms,
        )

    def _token_ids(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, str):
            return tuple(self._tokenizer.encode(checked_text(prompt), add_special_tokens=True))
        try:
            if len(prompt) and all(isinstance(item, Mapping) for item in prompt):
                chat = Chat(tuple(map(dict, cast(Sequence[Mapping[str, Any]], prompt))))
                return tuple(self._tokenizer.encode(checked_text(self._render(chat)), add_special_tokens=False))
            return tuple(checked_ids(cast(Sequence[int], prompt)))
        except TypeError as error:
            raise RequestError("A prompt is text, a list of token ids, or a list of messages.") from error

    def _render(self, chat: Chat) -> str:
        name, spec = self._tokenizer.name, self._tokenizer.spec
        if "default" not in spec.chat_templates:
            raise RequestError(f"{name} has no chat template. Pass text or token ids.")
        if self._template is None:
            source = spec.chat_templates["default"]
            self._template = ChatTemplate(f"The template of {name}", source, spec.special_tokens)
        return self._template.render(chat)
