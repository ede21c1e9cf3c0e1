"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Hashable
from hashlib import blake2b
from typing import Any, TypeVar

from msgspec.structs import replace

from engine.text.chat import Chat, Message
from inspector.logs.request import Prompt

T = TypeVar("T")


class Sharing:
    def __init__(self) -> None:
        self._first: dict[Hashable, Any] = {}

    def of(self, prompt: Prompt) -> Prompt:
        """An equal prompt, whose parts others may have too. Nobody may change them."""
        if not isinstance(prompt, Chat):
            return prompt
        messages = tuple(map(self._message, prompt.messages))
        return replace(prompt, messages=messages, tools=prompt.tools and self._nested(prompt.tools))

    def _message(self, message: Message) -> Message:
        if set(map(type, message.values())) == {str}:
            first: Message = self._first.setdefault((*message, *message.values()), message)
            return first
        return self._nested(message)

    def _nested(self, value: T) -> T:
        # Unlike `==`, these bytes tell key orders apart, and 1 from true. Nothing is ever loaded from them.
        first: T = self._first.setdefault(blake2b(marshal.dumps(value, 2), digest_size=16).digest(), value)  # type: ignore[arg-type]
        return first
