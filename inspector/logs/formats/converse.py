"""Bedrock's Converse bodies. They are Anthropic's under other names, and a block's key tells its type."""

import json
from collections.abc import Callable

from msgspec.structs import replace

from inspector.logs.fields import Fields, at_path, canonical, first, label, mapping, objects
from inspector.logs.formats import anthropic
from inspector.logs.formats.content import text_part
from inspector.logs.formats.marks import MARK
from inspector.logs.request import Request

_CONVERSE_KEYS = frozenset({"tool_config", "inference_config", "additional_model_request_fields"})
_CONVERSE_BLOCKS = frozenset({"tool_use", "tool_result", "cache_point", "reasoning_content"})


def matches(record: Fields) -> bool:
    if not isinstance(messages := record.get("messages"), list):
        return False
    contents = [record.get("system"), *(message.get("content") for message in messages if isinstance(message, dict))]
    given = [block for content in contents if isinstance(content, list) for block in content]
    if not given or not all(isinstance(block, dict) and "type" not in block for block in given):
        return False
    has_converse_block = any(canonical(key) in _CONVERSE_BLOCKS for block in given for key in block)
    return has_converse_block or "model_id" in record or not _CONVERSE_KEYS.isdisjoint(record)


def read(record: Fields) -> list[Request]:
    messages = [
        {"role": message.get("role"), "content": blocks(message.get("content"), f"messages[{at}].content")}
        for at, message in enumerate(objects(record.get("messages"), "messages"))
    ]
    tools = _marked(objects(at_path(record, "tool_config.tools") or [], "tools"), _tool)
    body = {"system": blocks(record.get("system"), "system"), "messages": messages, "tools": tools}
    [request] = anthropic.read({**mapping(record.get("additional_model_request_fields")), **body})
    return [replace(request, model=label(record.get("model_id"), "modelId"))]


def blocks(value: object, where: str) -> list[Fields]:
    """In Anthropic's shape."""
    given = [text_part(value)] if isinstance(value, str) else objects(value or [], where)
    return _marked(given, lambda block: _block(block, where))


def _marked(given: list[Fields], convert: Callable[[Fields], Fields]) -> list[Fields]:
    """A cache point is no text. It marks what stands before it."""
    converted: list[Fields] = []
    for block in filter(None, given):
        if "cache_point" not in block:
            converted.append(convert(block))
        elif converted:
            converted[-1][MARK] = block["cache_point"]
    return converted


def _tool(tool: Fields) -> Fields:
    spec = mapping(tool.get("tool_spec"))
    return {**spec, "input_schema": at_path(spec, "input_schema.json")} if spec else {"type": next(iter(tool))}


def _block(block: Fields, where: str) -> Fields:
    if "text" in block:
        return text_part(block["text"])
    if "json" in block:
        return text_part(json.dumps(block["json"], ensure_ascii=False))
    kind, value = next(iter(block.items()))
    inner = mapping(value)
    match kind:
        case "tool_use":
            arguments = first(inner, "input", "arguments")
            return {"type": kind, "id": inner.get("tool_use_id"), "name": inner.get("name"), "input": arguments}
        case "tool_result":
            content = blocks(inner.get("content"), where)
            return {"type": kind, "tool_use_id": inner.get("tool_use_id"), "content": content}
        case "reasoning_content":
            return {"type": "thinking", "thinking": at_path(inner, "reasoning_text.text") or inner.get("text", "")}
        case "guard_content" if "text" in inner:
            return text_part(at_path(inner, "text.text"))
    return {"type": kind, "source": value}
