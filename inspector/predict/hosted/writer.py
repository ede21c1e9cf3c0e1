"""A request as its provider takes it, with its marks, for `--write-fixed`."""

import json
from typing import Any

from engine.text.chat import Chat, Message, content_text
from inspector.diagnosis.document import arguments_of
from inspector.logs import writer
from inspector.logs.fields import Fields, mapping
from inspector.logs.formats.anthropic import TOOL_CHANGES
from inspector.logs.formats.content import text_part
from inspector.logs.formats.marks import MARK
from inspector.logs.request import Provider, Request
from inspector.predict.hosted.blocks import BlockKind, ContentBlock, PromptPart, block_at, blocks_of
from inspector.predict.hosted.call import NO_FIELDS

_OF_A_TEMPLATE = ("chat_template_kwargs", "continue_final_message", "tools", "messages")


def record(request: Request, provider: Provider) -> Fields:
    chat, fields = request.prompt, request.hosted or NO_FIELDS
    assert isinstance(chat, Chat)
    blocks = blocks_of(chat)
    ttls = {
        at: {"ttl": point.ttl} if point.ttl else {}
        for point in fields.breakpoints
        if (at := block_at(point, chat, blocks)) is not None
    }
    plain = writer.record(request)
    body = _anthropic(chat, blocks, ttls) if provider is Provider.ANTHROPIC else _openai(plain, blocks, ttls)
    return {key: value for key, value in plain.items() if key not in _OF_A_TEMPLATE} | dict(fields.parameters) | body


def _openai(plain: Fields, blocks: list[ContentBlock], ttls: dict[int, Any]) -> Fields:
    messages = list(plain["messages"])
    for at, ttl in ttls.items():
        if (block := blocks[at]).message is not None and block.kind is not BlockKind.CALL:
            content = messages[block.message]["content"]
            parts = list(content) if content and not isinstance(content, str) else [text_part(content or "")]
            part = -1 if block.part is None else block.part
            parts[part] = {**parts[part], "prompt_cache_breakpoint": {"mode": "explicit", **ttl}}
            messages[block.message] = {**messages[block.message], "content": parts}
    return {"messages": messages} | ({"tools": plain["tools"]} if "tools" in plain else {})


def _anthropic(chat: Chat, blocks: list[ContentBlock], ttls: dict[int, Any]) -> Fields:
    tools, system, messages = list(map(_tool, chat.tools)), list[Fields](), list[Message]()
    for at, block in enumerate(blocks):
        point = {MARK: {"type": "ephemeral", **ttls[at]}} if at in ttls else {}
        if block.message is None:
            tools[block.part or 0] |= point
        elif block.section is PromptPart.SYSTEM:
            system.append(text_part(block.text) | point)
        else:
            role = "user" if block.kind is BlockKind.RESULT else block.role
            goes_on = at and (
                blocks[at - 1].message == block.message or (blocks[at - 1].kind is BlockKind.RESULT and role == "user")
            )
            if not goes_on:
                messages.append({"role": role, "content": []})
            messages[-1]["content"].append(_block(block, chat.messages[block.message]) | point)
    # An empty `system` tells this dialect from OpenAI's when the file is read again.
    return {"system": system, "messages": messages} | ({"tools": tools} if tools else {})


def _tool(tool: Fields) -> Fields:
    function = dict(tool["function"])
    # A provider's own tool was kept as its JSON.
    if "type" in (given := mapping(function.get("description"))):
        return given
    # OpenAI's dialect lets a tool go without parameters, and Anthropic's does not.
    schema = function.pop("parameters", None)
    return {**function, "input_schema": {"type": "object"} if schema is None else schema}


def _block(block: ContentBlock, message: Message) -> Fields:
    match block.kind:
        case BlockKind.THINKING:
            return {"type": "thinking", "thinking": block.text}
        case BlockKind.RESULT:
            return {
                "type": "tool_result",
                "tool_use_id": message.get("tool_call_id"),
                "content": content_text(message.get("content") or ""),
            }
        case BlockKind.CALL:
            call = message["tool_calls"][block.call]
            arguments = json.loads(arguments_of(call["function"]))
            return {"type": "tool_use", "id": call.get("id"), "name": call["function"]["name"], "input": arguments}
    change = mapping(block.text.partition("\n")[0])
    return change if change.get("type") in TOOL_CHANGES else text_part(block.text)
