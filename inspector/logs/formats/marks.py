"""Cache breakpoints and settings. Readers leave each mark on its block, and `extract` then takes them all off."""

import re
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat, Message
from engine.text.shared import once
from inspector.logs.fields import Fields, at_path, first, mapping, unquoted
from inspector.logs.request import Breakpoint, HostedFields, Request

MARK = "cache_control"
# On a system message whose blocks were joined into one text: those blocks.
JOINED = "joined_from"
_PARAMETERS = frozenset(
    {MARK, "tool_choice", "thinking", "output_config", "output_format", "parallel_tool_calls", "response_format"}
    | {"text", "reasoning", "reasoning_effort", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
_SERVER_TOOL = re.compile("web_search|web_fetch|code_execution|code_interpreter|file_search|tool_search|mcp")


def mark_of(block: object) -> Fields:
    """To add to whatever is made of this block. Empty if it has none."""
    mark = first(block, MARK, "prompt_cache_breakpoint", "cacheControl") if isinstance(block, dict) else None
    return {} if mark is None else {MARK: mark}


def is_system(message: Message) -> bool:
    return message.get("role") in ("system", "developer")


def address(chat: Chat, message: int) -> int:
    """A message's number, as a `Breakpoint` has it."""
    return message if message < len(list(takewhile(is_system, chat.messages))) else message - len(chat.messages)


def extract(request: Request, record: Fields) -> Request:
    """Moves the marks from its prompt to `hosted`, with the record's settings for a hosted cache."""
    if not isinstance(request.prompt, Chat):
        return request
    unfolded = request.hosted.unfolded if request.hosted else None
    chat = unfolded or request.prompt
    marks = [Breakpoint(None, _unless_last(at, chat.tools), ttl=ttl) for at, ttl in _marked(chat.tools)]
    marked = [at for at, message in enumerate(chat.messages) if _has_marks(message)]
    marks += [mark for at in marked for mark in _marks_in(chat.messages[at], address(chat, at))]
    parameters = _parameters(record)
    kinds = (str(mapping(tool).get("type")) for tool in _listed(unquoted(record.get("tools"))))
    server_tools = tuple(filter(_SERVER_TOOL.match, kinds)) if chat.tools else ()
    if not (marks or marked or parameters or server_tools or unfolded):
        return request
    parts = tuple(sys.intern(part["text"]) for part in chat.messages[0].get(JOINED, ()))
    return replace(
        request,
        prompt=unmarked(request.prompt) if marks or marked or unfolded else chat,
        with_header=request.with_header and unmarked(request.with_header),
        hosted=HostedFields(tuple(marks), parts, parameters, server_tools, unfolded=unfolded and unmarked(unfolded)),
    )


def _parameters(record: Fields) -> Fields:
    if "tool_config" in record or "additional_model_request_fields" in record:
        inner = mapping(record.get("additional_model_request_fields"))
        output = mapping(inner.get("output_config")) | mapping(record.get("output_config"))
        outer = {"tool_choice": at_path(record, "tool_config.tool_choice"), "output_config": output}
        record = inner | {key: value for key, value in outer.items() if value}
    return {key: record[key] for key in sorted(_PARAMETERS.intersection(record))}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


@once
def _has_marks(message: Message) -> bool:
    if MARK in message or JOINED in message:
        return True
    if type(message.get("content")) is str and "tool_calls" not in message:
        return False
    return any(MARK in block for key in ("content", "tool_calls") for block in _listed(message.get(key)))


def _marks_in(message: Message, number: int) -> list[Breakpoint]:
    parts, calls = message.get(JOINED) or _listed(message.get("content")), _listed(message.get("tool_calls"))
    marks = [Breakpoint(number, at if calls else _unless_last(at, parts), ttl=ttl) for at, ttl in _marked(parts)]
    marks += [Breakpoint(number, call=_unless_last(at, calls), ttl=ttl) for at, ttl in _marked(calls)]
    return marks + [Breakpoint(number, ttl=ttl) for _, ttl in _marked([message])]


def _marked(blocks: Sequence[Fields]) -> Iterator[tuple[int, str | None]]:
    """The place and the lifetime of each that has a breakpoint."""
    for at, block in enumerate(blocks):
        if MARK in block:
            ttl = mapping(block[MARK]).get("ttl")
            yield at, ttl if isinstance(ttl, str) else None


def _unless_last(at: int, among: Sequence[Fields]) -> int | None:
    return None if at == len(among) - 1 else at


def unmarked(chat: Chat) -> Chat:
    return replace(chat, messages=tuple(map(_unmarked, chat.messages)), tools=tuple(map(_unmarked, chat.tools)))


def _unmarked(given: Fields) -> Fields:
    return _without_marks(given) if _has_marks(given) else given


@once
def _without_marks(given: Fields) -> Fields:
    def bare(block: Fields) -> Fields:
        return {key: value for key, value in block.items() if key not in (MARK, JOINED)}

    inner = {key: list(map(bare, given[key])) for key in ("content", "tool_calls") if _listed(given.get(key))}
    return bare(given) | inner
