"""An OpenAI chat request, brought into the shape that vLLM hands to a chat template."""

import json
from collections.abc import Mapping
from itertools import count, repeat
from operator import itemgetter
from typing import Any

from msgspec import Struct, field

from engine.errors import RequestError
from engine.text.shared import once, shared

Message = dict[str, Any]

# Each kind of text part, and the field that holds its text.
TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# A part that names a tool. Its `text` is that name, for a template that takes only strings.
TOOL_REFERENCE = "tool_reference"
# All that `_message` reads beside the role and the content. Most messages have none of them.
_OTHER_KEYS = frozenset({"refusal", "tool_calls", "reasoning", "reasoning_content", "thinking", "tool_call_id", "name"})


class Chat(Struct, frozen=True):
    """As the client sent it."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def is_plain(message: Message) -> bool:
    """Whether a template gets only its role and a string."""
    return type(message.get("role")) is type(message.get("content")) is str and _OTHER_KEYS.isdisjoint(message)


def server_messages(chat: Chat, *, keep_parts: bool, knows_developer: bool) -> list[Message]:
    """Other chats may have the same objects, so nobody may change them."""
    messages = list(map(_message, chat.messages, count(), repeat(keep_parts)))
    if knows_developer or "developer" not in map(itemgetter("role"), messages):
        return messages
    system = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        return [{**system[0], "role": "system"}, *others]
    # Some templates take only one system message, and only in front.
    merged = "\n\n".join(filter(None, (content_text(message["content"]) for message in system)))
    return [{"role": "system", "content": merged}, *others]


def server_tools(chat: Chat) -> list[dict[str, Any]] | None:
    """The server rebuilds each tool, so its own keys get one order. Keys within `parameters` keep theirs."""
    return list(map(_tool, chat.tools, count())) or None


@once
def _tool(tool: dict[str, Any], at: int) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"tools[{at}] is not a function with a name.")
    rebuilt = {key: function.get(key) for key in ("name", "description", "parameters")}
    rebuilt |= {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    return shared({"type": "function", "function": shared(rebuilt)})


def content_text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if part["text"])


def checked_text(text: str) -> str:
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start]).strip("'")
        raise RequestError(f"The text has half a character ({half}), which no tokenizer takes.") from None
    return text


@once
def _message(given: Message, at: int, keep_parts: bool) -> Message:
    if is_plain(given):
        return {"role": given["role"], "content": given["content"]}
    where, role = f"messages[{at}]", given.get("role")
    if not isinstance(role, str):
        raise RequestError(f"{where} has no role.")
    content = _content(given.get("content") or given.get("refusal") or "", f"{where}.content")
    has_references = isinstance(content, list) and any(part["type"] == TOOL_REFERENCE for part in content)
    message: Message = {
        "role": role,
        "content": content if keep_parts and (role != "tool" or has_references) else content_text(content),
    }
    if role == "assistant":
        if calls := given.get("tool_calls"):
            message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        # Templates read the reasoning under three names.
        names = ("reasoning", "reasoning_content", "thinking")
        reasoning = next((given[name] for name in names if given.get(name) is not None), None)
        if reasoning is not None:
            message |= dict.fromkeys(names, reasoning)
    return message | {key: given[key] for key in ("tool_call_id", "name") if given.get(key) is not None}


def _content(content: object, where: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts.")
    return [_part(part, f"{where}[{at}]") for at, part in enumerate(content)]


def _part(part: object, where: str) -> dict[str, Any]:
    if isinstance(part, dict) and part.get("type") == TOOL_REFERENCE and isinstance(part.get("name"), str):
        return {**part, "text": part["name"]}
    return {"type": "text", "text": _part_text(part, where)}


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RequestError(f"{where} must be a string or an object.")
    kind = str(part.get("type", "text"))
    if kind not in TEXT_FIELDS:
        raise RequestError(f"{where} is a part of type '{kind}', which has no text to tokenize.")
    text = part.get(TEXT_FIELDS[kind])
    if not isinstance(text, str):
        raise RequestError(f"{where} has no '{TEXT_FIELDS[kind]}' string.")
    return text


def _tool_calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        raise RequestError(f"{where} must be a list.")
    parsed = []
    for at, call in enumerate(calls):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RequestError(f"{where}[{at}] is not a function call with a name.")
        parsed.append({**call, "function": {**function, "arguments": _arguments(function.get("arguments"))}})
    return parsed


def _arguments(arguments: object) -> dict[str, Any]:
    """An object, in its own key order. The server takes anything else for an empty one."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return shared(arguments) if isinstance(arguments, dict) else {}
