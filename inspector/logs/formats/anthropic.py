"""Anthropic Messages bodies, converted as vLLM's endpoint converts them."""

from itertools import chain, count

from msgspec.structs import replace

from engine.text.chat import TOOL_REFERENCE, Message, content_text
from engine.text.shared import once
from inspector.logs.fields import Fields, at_path, fields, first, listed, mapping, objects
from inspector.logs.formats.content import (
    Caveats,
    as_json,
    content,
    each_once,
    part_text,
    text_part,
    tool_call,
    tool_calls_in,
)
from inspector.logs.formats.marks import JOINED, mark_of
from inspector.logs.formats.openai_chat import BILLING_HEADER, chat
from inspector.logs.formats.responses import NO_HISTORY
from inspector.logs.request import LOGGED_AT, HostedFields, Link, MessagesApi, Request

TOOL_CHANGES = ("tool_addition", "tool_removal")
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", *TOOL_CHANGES)
_NO_THINKING = ("disabled", "between_tools")


def matches(record: Fields) -> bool:
    if "messages" not in record:
        return False
    if "system" in record:
        return True
    messages = listed(record["messages"], "messages")
    # A gateway sends Claude's traffic in OpenAI's shape.
    if any(map(_is_openais, messages, count())):
        return False
    is_claude = str(record.get("model")).startswith("claude")
    has_its_shape = "max_tokens" in record and not _has_system(objects(messages[:1], "messages"))
    return (
        any(map(_has_its_blocks, messages))
        or any("input_schema" in tool for tool in objects(record.get("tools") or [], "tools"))
        or "anthropic_version" in record
        or _continues_thread(record)
        or ((is_claude or "thinking" in record or "output_config" in record) and has_its_shape)
    )


@once
def _is_openais(given: object, at: int) -> bool:
    message = fields(given, f"messages[{at}]")
    return "tool_calls" in message or message.get("role") == "tool"


@once
def _has_its_blocks(given: object) -> bool:
    blocks = _all_blocks(fields(given, "A message").get("content"), "content")
    return any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)


def read(record: Fields) -> list[Request]:
    caveats: Caveats = {NO_HISTORY} if _continues_thread(record) else set()
    system = whole = _system(record.get("system"), "system", caveats, drops_header=False)
    if whole and BILLING_HEADER in whole[0]["content"]:
        system = _system(record.get("system"), "system", caveats)
    messages = [*system, *each_once(record.get("messages"), "messages", caveats, _converted)]
    changes = list(map(_tool_changes, listed(record.get("messages"), "messages")))
    thinking_off = at_path(record.get("thinking"), "type") in _NO_THINKING
    if (effort := at_path(record.get("output_config"), "effort")) and not thinking_off:
        record = {**record, "reasoning_effort": effort}
    prompt = chat({**record, "tools": _tools_in_force(record, [*chain.from_iterable(changes)])}, messages, caveats)
    has_inline_system = any(message.get("role") == "system" for message in messages[len(system) :])
    route = MessagesApi(has_inline_system, thinking_off) if has_inline_system or thinking_off else None
    # A last assistant message is a prefill.
    if messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls"):
        prompt = replace(prompt, continue_final_message=True)
    with_header = replace(prompt, messages=(*whole, *messages[len(system) :])) if whole != system else None
    hosted = None
    if any(changes):
        tools, in_place = chat(record, messages, set()).tools, list(system)
        for at, message in enumerate(objects(record.get("messages"), "messages")):
            where = f"messages[{at}].content"
            in_place += _with_changes_as_text(message, where, tools) if changes[at] else convert(message, where, set())
        hosted = HostedFields(unfolded=replace(prompt, messages=tuple(in_place), tools=tools))
    request = Request(prompt, with_header=with_header, messages_api=route, hosted=hosted, caveats=tuple(caveats))
    if thread := mapping(record.get("thread")):
        parent = thread.get("previous_message_id")
        request = replace(request, link=Link(str(parent) if parent else None, is_thread=True))
    return [request]


def _continues_thread(record: Fields) -> bool:
    return mapping(record.get("thread")).get("type") == "continue"


def _converted(given: Fields, where: str, caveats: Caveats) -> list[Message]:
    return convert(given, f"{where}.content", caveats)


@once
def _tool_changes(given: object) -> list[Fields]:
    message = fields(given, "A message")
    blocks = message["content"] if isinstance(message.get("content"), list) else ()
    return [block for block in blocks if isinstance(block, dict) and block.get("type") in TOOL_CHANGES]


def _with_changes_as_text(message: Fields, where: str, tools: tuple[Fields, ...]) -> list[Message]:
    """Claude reads a change where it stands. Its text is a line of its JSON, and then the tool that it loads."""
    blocks = _all_blocks(message["content"], where)
    for at, block in enumerate(blocks):
        if block.get("type") in TOOL_CHANGES:
            name = at_path(block, "tool.name") if block["type"] == "tool_addition" else None
            loaded = [tool["function"] for tool in tools if name and tool["function"].get("name") == name]
            blocks[at] = text_part("\n".join(as_json(item, set()) for item in (block, *loaded))) | mark_of(block)
    if message.get("role") != "system":
        return convert({**message, "content": blocks}, where, set())
    # `convert` would join a system message's blocks into one text.
    parts = [text_part(part_text(block, where, set())) | mark_of(block) for block in blocks]
    return [{"role": "system", "content": parts, LOGGED_AT: where}]


def _tools_in_force(record: Fields, changes: list[Fields]) -> object:
    """A template has one list of tools, so vLLM applies the conversation's additions and removals to it."""
    if not changes:
        return first(record, "tools", "functions")
    in_force = {str(tool.get("name")): tool for tool in objects(record.get("tools") or [], "tools")}
    for change in changes:
        named = mapping(change.get("tool"))
        tool = mapping(named.get("definition")) or in_force.get(str(named.get("name")), {})
        if change["type"] == "tool_removal":
            in_force.pop(str(tool.get("name")), None)
        elif tool:
            in_force[str(tool.get("name"))] = {key: value for key, value in tool.items() if key != "defer_loading"}
    return list(in_force.values())


def convert(given: Fields, where: str, caveats: Caveats) -> list[Message]:
    """Each tool result becomes a message of its own, before the rest."""
    if given.get("role") == "system":
        return _system(given.get("content"), where, caveats)
    if len(given) == 2 and "role" in given and type(given.get("content")) is str:
        # Most of a conversation's history is such messages, and the rest of this would change nothing.
        return [{"role": given["role"], LOGGED_AT: where, "content": given["content"]}]
    results: list[Message] = []
    message: Message = {key: value for key, value in given.items() if key in ("role", "tool_call_id")}
    # A gateway may mix OpenAI's calls into such a body.
    if calls := tool_calls_in(given, where.removesuffix(".content")):
        message["tool_calls"] = calls
    parts = []
    blocks = _blocks(given.get("content"), where)
    changes_tools_only = bool(given.get("content")) and not blocks
    for at, block in enumerate(blocks):
        match block.get("type"):
            case "tool_use":
                call = tool_call(block.get("id"), block.get("name"), block.get("input")) | mark_of(block)
                message["tool_calls"] = [*message.get("tool_calls", ()), call]
            case "tool_result":
                results += _results(block, where, content(block.get("content"), f"{where}[{at}].content", caveats))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + str(block.get("thinking", ""))
            case _:
                parts.append(text_part(part_text(block, f"{where}[{at}]", caveats)) | mark_of(block))
    if (results or changes_tools_only) and not parts and "tool_calls" not in message:
        return results
    # A single part becomes a string, and its breakpoint moves to the message.
    is_single = len(parts) == 1
    mark = mark_of(parts[0]) if is_single else {}
    return [*results, {**message, **mark, LOGGED_AT: where, "content": parts[0]["text"] if is_single else parts}]


def _results(block: Fields, where: str, given: str | list[Fields]) -> list[Message]:
    """The tools that a search found follow its text, in a message of their own."""
    message = {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), LOGGED_AT: where}
    references = [part for part in given if part["type"] == TOOL_REFERENCE] if isinstance(given, list) else []
    text = content_text(given if isinstance(given, str) else [part for part in given if part not in references])
    mark = (mark_of(given[-1]) if isinstance(given, list) and given else {}) | mark_of(block)
    if references:
        return [{**message, "content": text}, {**message, "content": references, **mark}]
    return [{**message, "content": text, **mark}]


def _has_system(messages: list[Fields]) -> bool:
    return bool(messages) and messages[0].get("role") in ("system", "developer")


def _blocks(value: object, where: str) -> list[Fields]:
    return [block for block in _all_blocks(value, where) if block.get("type") not in TOOL_CHANGES]


def _all_blocks(value: object, where: str) -> list[Fields]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [text_part(item) if isinstance(item, str) else fields(item, where) for item in items]


def _system(value: object, where: str, caveats: Caveats, *, drops_header: bool = True) -> list[Message]:
    parts = [text_part(part_text(block, where, caveats)) | mark_of(block) for block in _blocks(value, where)]
    if isinstance(value, list) and drops_header:
        parts = [part for part in parts if not part["text"].startswith(BILLING_HEADER)]
    text, blocks = "".join(part["text"] for part in parts), {JOINED: parts} if isinstance(value, list) else {}
    return [{"role": "system", "content": text, LOGGED_AT: where, **blocks}] if text else []
