"""Replies in OpenAI's shape, whole or as a stream of chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from inspector.server.bodies import Body, ChatBody
from inspector.view.prompts import PromptView

Json = dict[str, Any]


class ReplyWriter:
    def __init__(self, body: Body, model: str) -> None:
        self._body, self._is_chat = body, isinstance(body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        # For each choice that a stream has begun: the characters and tokens sent, or None once it has ended.
        self._sent: dict[int, tuple[int, int] | None] = {}

    def whole(self, prompts: Sequence[PromptView]) -> Json:
        choices = []
        for index, prompt in enumerate(prompts):
            message = {"role": "assistant", "content": prompt.reply}
            text: Json = {"message": message} if self._is_chat else {"text": prompt.reply}
            choices.append(self._choice(index, prompt, text, 0, opening=True))
        return {**self._envelope(choices, prompts[0], chunk=False), "usage": self._usage(prompts)}

    def chunks(self, prompts: Sequence[PromptView]) -> Iterator[Json]:
        """What is new since the last call."""
        options = self._body.stream_options
        for index, prompt in enumerate(prompts):
            opening, sent = index not in self._sent, self._sent.get(index, (0, 0))
            if sent is None or (prompt.active and len(prompt.output_ids) == sent[1]):
                continue
            self._sent[index] = (len(prompt.reply), len(prompt.output_ids)) if prompt.active else None
            new = prompt.reply[sent[0] :]
            delta = {"role": "assistant", "content": new} if opening else {"content": new}
            text: Json = {"delta": delta} if self._is_chat else {"text": new}
            choice = self._choice(index, prompt, text, sent[1], opening=opening)
            chunk = self._envelope([choice], prompt if opening else None, chunk=True)
            if options and options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = self._usage([prompt])
            yield chunk
        if options and options.include_usage and not any(prompt.active for prompt in prompts):
            yield {**self._envelope([], None, chunk=True), "usage": self._usage(prompts)}

    def _envelope(self, choices: list[Json], prompt: PromptView | None, *, chunk: bool) -> Json:
        kind = ("chat.completion.chunk" if chunk else "chat.completion") if self._is_chat else "text_completion"
        envelope: Json = {**self._head, "object": kind, "choices": choices}
        if prompt and self._is_chat and self._body.return_token_ids:
            envelope["prompt_token_ids"] = prompt.token_ids.tolist()
        return envelope

    def _choice(self, index: int, prompt: PromptView, text: Json, first_token: int, *, opening: bool) -> Json:
        choice = {"index": index, **text, "logprobs": None, "finish_reason": None if prompt.active else prompt.status}
        if self._body.return_token_ids:
            choice["token_ids"] = prompt.output_ids[first_token:]
            if opening and not self._is_chat:
                choice["prompt_token_ids"] = prompt.token_ids.tolist()
        return choice

    def _usage(self, prompts: Sequence[PromptView]) -> Json:
        # A prompt counts once, however many replies it has.
        firsts = prompts[:: self._body.n or 1]
        asked, answered = sum(p.num_tokens for p in firsts), sum(len(p.output_ids) for p in prompts)
        return {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
            "prompt_tokens_details": {"cached_tokens": sum(p.cached_tokens or 0 for p in firsts)},
        }
