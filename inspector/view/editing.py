"""A prompt as texts that a person can edit, and back."""

import json

from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat, Message
from inspector.logs.fields import tokens
from inspector.logs.files.json_records import parse
from inspector.logs.formats.content import tools
from inspector.logs.request import Hashes, Missing, Prompt, Text, Tokens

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
