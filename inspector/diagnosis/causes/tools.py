"""The tool list changed: its members, their order, or something in one definition."""

import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.causes.value_names import title_of, value_name_of
from inspector.diagnosis.document import pieces, rewrite_chats, squeeze
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.moving import append_taken
from inspector.diagnosis.fixes.stretches import Extractor
from inspector.diagnosis.json_values import NOTHING, beyond, canonical, common_part, dumps
from inspector.logs.request import Prompt

Tool = dict[str, Any]
_VARYING = "varying tools"
# By dialect: where a request has its tools, one tool's definition, and the schema in that.
_PATHS = {
    "openai": ("tools", "[{}].function", "parameters"),
    "responses": ("tools", "[{}]", "parameters"),
    "anthropic": ("tools", "[{}]", "input_schema"),
    "converse": ("toolConfig.tools", "[{}].toolSpec", "inputSchema"),
    "gemini": ("tools", "[*].functionDeclarations[{}]", "parameters"),
}


def tool_text(tool: Tool) -> str:
    return json.dumps(tool["function"], ensure_ascii=False)


def detect(old: Sequence[Tool], new: Sequence[Tool], dialect: str) -> Cause | None:
    if list(map(tool_text, old)) == list(map(tool_text, new)):
        return None
    listed, definition, schema = _PATHS.get(dialect, _PATHS["openai"])
    old_names, new_names = ([_name(tool) for tool in tools] for tools in (old, new))
    names = excerpts(", ".join(old_names) or "no tools", ", ".join(new_names) or "no tools")
    if sorted(old_names) != sorted(new_names):
        title = "The set of tools changes" if old and new else "Some requests are sent without the tools"
        advice = (
            "List the same tools in every request, and say in the last message which may be called. "
            "Your code must then refuse a call that is not allowed."
        )
        return Cause("tool_set_changed", listed, title, advice, names, (PIN_TOOLS,))
    if old_names != new_names:
        return _order(listed, "The same tools, in another order", "Sort the tools by name.", names)
    at, a, b = next((at, a, b) for at, (a, b) in enumerate(zip(old, new, strict=True)) if tool_text(a) != tool_text(b))
    evidence, before, after = excerpts(tool_text(a), tool_text(b)), _description(a), _description(b)
    where = f"{listed}{definition.format(at)}.{schema if before == after else 'description'}"
    if before != after and squeeze(before) == squeeze(after):
        title, advice = "The same description, with other whitespace", "Build it the same way each time, to the byte."
        return Cause("whitespace", where, title, advice, excerpts(before, after, spacing=True), (_SORT,))
    if _form(a) == _form(b):
        advice = "Sort the keys of each schema, and whatever in it is built from a set."
        return _order(listed, "A tool's definition, in another order", advice, evidence)
    evidence = evidence if before == after else excerpts(before, after)
    name = value_name_of(evidence)
    title = title_of(name, "in a tool's definition")
    advice = "Keep the definitions fixed, and give what varies in a message."
    return Cause("volatile_value", where, title, advice, evidence, (_MOVE,), mechanism=_VARYING, value_name=name)


def _order(where: str, title: str, advice: str, evidence: tuple[Any, ...]) -> Cause:
    return Cause("unstable_order", where, title, advice, evidence, (_SORT,), mechanism="tool order")


def _form(tool: Tool) -> str:
    """Equal for two definitions that differ in order alone, also that of a list inside a string."""
    return " ".join(sorted(re.findall(r"\w+|[^\w\s]", canonical(tool).replace("\\n", " "))))


def _sort(traffic: Traffic) -> list[Prompt]:
    """By name, and each written as it first was, so that no schema is changed in a way that it never had."""
    first: dict[str, Tool] = {}

    def in_order(chat: Chat) -> Chat:
        return replace(chat, tools=tuple(first.setdefault(_form(tool), tool) for tool in sorted(chat.tools, key=_name)))

    return rewrite_chats(traffic.requests, in_order)


def _listed_tools(traffic: Traffic) -> list[Tool]:
    return [tool for request in traffic.requests if isinstance(request.prompt, Chat) for tool in request.prompt.tools]


def _pin(traffic: Traffic) -> list[Prompt]:
    """Every request lists every tool, in the order they first came. A tool that it had keeps its definition."""
    all_tools: dict[str, Tool] = {}
    for tool in _listed_tools(traffic):
        all_tools.setdefault(_name(tool), tool)
    pinned: list[tuple[Prompt, list[str]]] = []
    restricted: set[int] = set()
    for request in traffic.requests:
        prompt, instructions = request.prompt, []
        if isinstance(prompt, Chat):
            allowed = {_name(tool): tool for tool in prompt.tools}
            if withheld := [name for name in all_tools if name not in allowed]:
                restricted.add(request.index)
            if withheld or traffic.previous.get(request.index) in restricted:
                instructions.append(_restriction(list(allowed), withheld))
            prompt = replace(prompt, tools=tuple((all_tools | allowed).values()))
        pinned.append((prompt, instructions))
    return append_taken(traffic, pinned)


def _restriction(allowed: Sequence[str], withheld: Sequence[str]) -> str:
    if not (allowed and withheld):
        return "You may call every tool again." if allowed else "Call no tool."
    shorter = min(allowed, withheld, key=len)
    return f"{'Call only' if shorter is allowed else 'Do not call'} these tools: {', '.join(shorter)}."


class _Versions:
    """All definitions of one tool, split into what they share and what varies."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        keys = [{piece.key for piece in pieces(text)} for text in set(map(_description, tools))]
        self._descriptions = Extractor(map(_description, tools), frozenset(set.union(*keys) - set.intersection(*keys)))
        self._schema = common_part([tool["function"].get("parameters") or {} for tool in tools])

    def pull(self, tool: Tool, taken: list[str]) -> Tool:
        function, varying = dict(tool["function"]), list[str]()
        description = self._descriptions.pull(_description(tool), varying)
        if varying:
            function["description"] = description
        rest = NOTHING if self._schema is NOTHING else beyond(function.get("parameters") or {}, self._schema)
        if rest is not NOTHING:
            function["parameters"] = self._schema
            if rest:
                varying.append(dumps(rest))
        taken += (f"For {_name(tool)}: {text}" for text in varying)
        return {**tool, "function": function}


def _move(traffic: Traffic) -> list[Prompt]:
    by_name: dict[str, dict[str, Tool]] = {}
    for tool in _listed_tools(traffic):
        by_name.setdefault(_name(tool), {}).setdefault(tool_text(tool), tool)
    versions = {name: _Versions(list(tools.values())) for name, tools in by_name.items() if len(tools) > 1}

    def pulled(prompt: Prompt) -> tuple[Prompt, list[str]]:
        taken: list[str] = []
        if not isinstance(prompt, Chat):
            return prompt, taken
        tools = [versions[_name(tool)].pull(tool, taken) if _name(tool) in versions else tool for tool in prompt.tools]
        return replace(prompt, tools=tuple(tools)), taken

    return append_taken(traffic, [pulled(request.prompt) for request in traffic.requests])


def _name(tool: Tool) -> str:
    return str(tool["function"].get("name"))


def _description(tool: Tool) -> str:
    return str(tool["function"].get("description", ""))


_SORT = Fix(_sort, Stage.NORMALISE, Effect.REORDERS)
_MOVE = Fix(_move, Stage.MOVE, Effect.MOVES)
PIN_TOOLS = Fix(_pin, Stage.KEEP_OPENING, Effect.MORE_TOOLS)
