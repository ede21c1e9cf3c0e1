"""For the prompt editor: a prompt as texts that a person can edit, and where its blocks begin in those texts."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from engine.cache.keys import blocks_for
from engine.errors import RequestError
from engine.text.chat import Chat, Message
from inspector.logs.fields import tokens
from inspector.logs.files.json_records import parse
from inspector.logs.formats.content import tools
from inspector.logs.request import Hashes, Missing, Prompt, Text, Tokens
from inspector.view.preview import Preview
from inspector.view.watched_cache import WatchedCache

_ROLES = ("system", "developer", "user", "assistant", "tool")


def texts_of(prompt: Prompt) -> list[tuple[str, str]]:
    """Each text, with its label. Tool calls are not among them, and are sent again as they were."""
    match prompt:
        case Text(text) | Tokens(text=str(text)):
            return [("prompt", text)]
        case Tokens(ids):
            return [("token ids", " ".join(map(str, ids)))]
        case Hashes() | Missing():
            return []
        case Chat():
            texts = [
                (message["role"] if message.get("role") in _ROLES else "message", text)
                for message in _with_system(prompt)
                for text in _texts(message)
            ]
            if prompt.tools:
                texts.append(("tools", json.dumps(prompt.tools, indent=1, ensure_ascii=False)))
            return texts


def with_texts(prompt: Prompt, texts: list[str]) -> Prompt:
    match prompt:
        case Text():
            return replace(prompt, text=texts[0])
        case Tokens(text=str(text)):
            return prompt if texts[0] == text else Text(texts[0], add_special_tokens=False)
        case Tokens():
            return tokens(texts[0].replace(",", " ").split(), "The prompt")
        case Hashes() | Missing():
            return prompt
        case Chat():
            return _edited_chat(prompt, texts)


def _with_system(chat: Chat) -> tuple[Message, ...]:
    """A chat without a system message gets an empty one to fill."""
    if chat.messages[0].get("role") in ("system", "developer"):
        return chat.messages
    return ({"role": "system", "content": ""}, *chat.messages)


def _texts(message: Message) -> list[str]:
    content = message.get("content") or ""
    if isinstance(content, str):
        return [] if message.get("tool_calls") and not content else [content]
    return [part["text"] for part in content]


def _edited_chat(chat: Chat, texts: list[str]) -> Chat:
    edited, messages = iter(texts), []
    for message in _with_system(chat):
        if new := [next(edited) for _ in _texts(message)]:
            parts = isinstance(message.get("content"), list)
            message = {**message, "content": [{"type": "text", "text": text} for text in new] if parts else new[0]}
        messages.append(message)
    if len(messages) > len(chat.messages) and not messages[0]["content"]:
        del messages[0]
    try:
        listed = parse(next(edited, "").strip() or "[]")
    except ValueError as error:
        raise RequestError(f"The tools are not valid JSON: {error}") from error
    return replace(chat, messages=tuple(messages), tools=tools(listed, set()))


class Stretch(NamedTuple):
    """The characters of a text that lie in one block."""

    start: int
    end: int
    block: int
    # False where the block began before the text did.
    opens_block: bool


class BlockEdges:
    def __init__(self, preview: Preview, watched: WatchedCache, texts: Sequence[str]) -> None:
        self.preview = preview
        self._watched, self._ids = watched, preview.token_ids
        self._places = _places(texts, watched.span_text(self._ids, 0, len(self._ids)))
        # Where each block ends in the whole prompt. A long one is cut only as far as it is looked at.
        self._ends: list[int] = []

    def stretches(self, text: int, start: int, end: int) -> Iterator[Stretch]:
        """Cuts `start:end` of a text at block edges. Empty if the template rewrote the text, such as tools."""
        if (place := self._places[text]) is None:
            return
        first, last, origin = max(place.start, place.origin + start), min(place.end, place.origin + end), place.origin
        ends, num_blocks = self._ends, blocks_for(len(self._ids), self.preview.block_size)
        while len(ends) < num_blocks and (not ends or ends[-1] < last):
            ends.append((ends[-1] if ends else 0) + len(self._watched.block_text(self._ids, len(ends))))
        for block in range(bisect_right(ends, first), len(ends)):
            begins = ends[block - 1] if block else 0
            if max(begins, first) >= last:
                return
            yield Stretch(max(begins, first) - origin, min(ends[block], last) - origin, block, begins >= first)


class _Place(NamedTuple):
    """In the whole prompt: where a text's first character would be, and the part of it that a template never trims."""

    origin: int
    start: int
    end: int


def _places(texts: Sequence[str], prompt: str) -> list[_Place | None]:
    """Finds each text in the prompt, last first: a template adds little after the messages, and much before."""
    places: list[_Place | None] = []
    end = len(prompt)
    for text in reversed(texts):
        kept = text.strip()
        if kept and (start := _last_whole(kept, prompt, end)) >= 0:
            places.append(_Place(start - (len(text) - len(text.lstrip())), start, start + len(kept)))
            end = start
        else:
            places.append(None)
    return places[::-1]


def _last_whole(text: str, prompt: str, end: int) -> int:
    """A short text must not be taken for a part of one of the template's words."""
    at = last = prompt.rfind(text, 0, end)
    while at >= 0 and (prompt[at - 1 : at].isalnum() or prompt[at + len(text) :][:1].isalnum()):
        at = prompt.rfind(text, 0, at + len(text) - 1)
    return at if at >= 0 else last
