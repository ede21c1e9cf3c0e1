"""A streamed reply, put together as the server would have sent it whole."""

import base64
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from inspector.logs.files.json_records import parse

Json = dict[str, Any]

# A stream gives these in pieces. Any other field comes whole, or is repeated.
_JOINED = frozenset(
    {"content", "text", "reasoning", "reasoning_content", "refusal", "arguments", "thinking", "partial_json"}
    | {"response", "generation"}
)
_BEDROCK_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata", "chunk"}
)


def events_in(stream: str) -> Iterator[Json]:
    """Of server-sent events, or of lines of JSON. One that was cut off is left out."""
    for line in stream.split("\n"):
        if line.startswith(("data:", "{")):
            try:
                yield parse(line.removeprefix("data:"))
            except ValueError:
                continue


def assemble(chunks: Iterable[object]) -> Json:
    """From the chunks of OpenAI, Anthropic, Gemini, Bedrock or Ollama. Raises ValueError for others."""
    whole: Json = {}
    try:
        for chunk in chunks:
            _add(whole, chunk)
        for block in whole.get("content", ()):
            if arguments := block.pop("partial_json", None):
                # A reply that was cut inside a call's arguments still has its usage.
                with contextlib.suppress(ValueError):
                    block["input"] = parse(arguments)
    except (TypeError, KeyError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError("It is in no known shape.") from error
    return whole


def _add(whole: Json, chunk: Any) -> None:
    kind = chunk.get("type")
    if len(chunk) == 1 and next(iter(chunk)) in _BEDROCK_EVENTS:
        _add(whole, *chunk.values())
    elif "bytes" in chunk:
        # Bedrock passes on the vendor's own chunk.
        _add(whole, parse(base64.b64decode(chunk["bytes"]).decode()))
    elif "contentBlockIndex" in chunk:
        _add_converse(whole, chunk)
    elif kind in ("response.completed", "response.incomplete", "response.failed"):
        whole.update(chunk["response"])
    elif kind == "message_start":
        whole.update(chunk["message"], content=[])
    elif kind == "content_block_start":
        whole["content"].append(chunk["content_block"])
    elif kind == "content_block_delta":
        _merge(whole["content"][chunk["index"]], {k: v for k, v in chunk["delta"].items() if k != "type"})
    elif kind == "message_delta":
        _merge(whole, {**chunk["delta"], "usage": chunk.get("usage")})
    elif kind in (None, "error"):
        _merge(whole, chunk)


def _add_converse(whole: Json, chunk: Json) -> None:
    blocks = whole.setdefault("output", {"message": {"role": "assistant", "content": []}})["message"]["content"]
    if chunk["contentBlockIndex"] >= len(blocks):
        blocks.append({})
    part = chunk.get("start") or chunk.get("delta") or {}
    if "input" in part.get("toolUse", ()):
        part = {"toolUse": {"arguments": part["toolUse"]["input"]}}
    _merge(blocks[-1], part)


def _merge(whole: Json, part: Json) -> None:
    for name, value in part.items():
        name = "message" if name == "delta" else name
        if value is None:
            continue
        if name in ("choices", "candidates", "tool_calls"):
            items = whole.setdefault(name, [])
            for item in value:
                known = next((known for known in items if known["index"] == item.get("index")), None)
                # Ollama sends each call whole, and numbers none.
                if known is None or isinstance((item.get("function") or {}).get("arguments"), dict):
                    items.append(known := {"index": item.get("index")})
                _merge(known, item)
        elif isinstance(value, dict):
            _merge(whole.setdefault(name, {}), value)
        elif name in ("token_ids", "parts"):
            whole.setdefault(name, []).extend(value)
        elif name in _JOINED and isinstance(value, str):
            whole[name] = whole.get(name, "") + value
        elif value != "" or name not in whole:
            whole[name] = value
