"""The tool list changed: its order, its members, or a description."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.json_order import canonical
from inspector.diagnosis.causes.stretches import Extractor
from inspector.diagnosis.document import append, pieces, squeeze
from inspector.diagnosis.excerpt import excerpts
from inspector.logs.request import Prompt, Request

Tool = dict[str, Any]


def tool_text(tool: Tool) -> str:
    return json.dumps(tool["function"], ensure_ascii=False)


def detect(old: Sequence[Tool], new: Sequence[Tool]) -> Cause | None:
    if list(map(tool_text, old)) == list(map(tool_text, new)):
        return None
    old_names, new_names = ([_name(tool) for tool in tools] for tools in (old, new))
    if sorted(old_names) != sorted(new_names):
        advice = "List the same tools in every request, and restrict them with tool_choice or in the last message."
        evidence = excerpts(", ".join(old_names) or "no tools", ", ".join(new_names) or "no tools")
        return Cause("tool_set_changed", "tools", "The set of tools changes", advice, evidence)
    if old_names != new_names:
        evidence = excerpts(", ".join(old_names), ", ".join(new_names))
        return Cause(
            "unstable_order", "tools", "The same tools, in another order", "Sort the tools by name.", evidence, sort
        )
    at, a, b = next((at, a, b) for at, (a, b) in enumerate(zip(old, new, strict=True)) if tool_text(a) != tool_text(b))
    evidence = excerpts(tool_text(a), tool_text(b))
    if canonical(a) == canonical(b):
        title, advice = "A tool's schema, in another order", "Serialise tool schemas with sorted keys and sorted lists."
        return Cause("unstable_order", "tools", title, advice, evidence, sort)
    before, after = _description(a), _description(b)
    if before == after:
        advice = "Keep the schema fixed, and give the changing values in the last message."
        return Cause("volatile_value", f"tools[{at}].function.parameters", "A tool's schema changes", advice, evidence)
    where = f"tools[{at}].function.description"
    if squeeze(before) == squeeze(after):
        title, advice = "The same description, with other whitespace", "Build it the same way each time, to the byte."
        return Cause("whitespace", where, title, advice, excerpts(before, after, spacing=True), sort)
    notes = frozenset({piece.key for piece in pieces(before)} ^ {piece.key for piece in pieces(after)})
    title, advice = "A value changes in a tool's description", "Move the varying text to the end of the last message."
    return Cause("volatile_value", where, title, advice, excerpts(before, after), move_to_end, notes)


def sort(requests: Sequence[Request], _: frozenset[str]) -> list[Prompt]:
    """By name, and each written as it first was, so that no schema is changed in a way that it never had."""
    first: dict[str, Tool] = {}
    return [
        replace(p, tools=tuple(first.setdefault(squeeze(canonical(t)), t) for t in sorted(p.tools, key=_name)))
        if isinstance(p := request.prompt, Chat)
        else p
        for request in requests
    ]


def move_to_end(requests: Sequence[Request], varying: frozenset[str]) -> list[Prompt]:
    chats = [request.prompt for request in requests if isinstance(request.prompt, Chat)]
    extractor = Extractor((_description(tool) for chat in chats for tool in chat.tools), varying)

    def fixed(chat: Chat) -> Prompt:
        taken: list[str] = []
        kept = [extractor.pull(_description(tool), taken) for tool in chat.tools]
        tools = tuple(
            tool if text == _description(tool) else {**tool, "function": {**tool["function"], "description": text}}
            for tool, text in zip(chat.tools, kept, strict=True)
        )
        return append(replace(chat, tools=tools), "\n".join(taken)) if taken else chat

    return [fixed(r.prompt) if isinstance(r.prompt, Chat) else r.prompt for r in requests]


def _name(tool: Tool) -> str:
    return str(tool["function"].get("name"))


def _description(tool: Tool) -> str:
    return str(tool["function"].get("description", ""))
