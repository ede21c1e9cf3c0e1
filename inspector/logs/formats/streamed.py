"""A streamed reply, put together as the server would have sent it whole."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]

# A stream gives these in pieces. Any other field comes whole, or is repeated.
_JOINED = frozenset(
    {"content", "text", "reasoning", "reasoning_content", "refusal", "arguments", "thinking", "partial_json"}
)


def events_in(stream: str) -> Iterator[Json]:
    """Of server-sent events. One that was cut off is left out."""
    for line in stream.split("\n"):
        if line.startswith("data:"):
            try:
                yield json.loads(line[5:])
            except (ValueError, RecursionError):
                continue


def assemble(chunks: Iterable[object]) -> Json:
    """From OpenAI's chat, completion or Responses chunks, or Anthropic's. Raises ValueError for others."""
    whole: Json = {}
    try:
        for chunk in chunks:
            _add(whole, chunk)
        for block in whole.get("content", ()):
            if arguments := block.pop("partial_json", None):
                block["input"] = json.loads(arguments)
    except (TypeError, KeyError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError("It is in no known shape.") from error
    return whole


def _add(whole: Json, chunk: Any) -> None:
    kind = chunk.get("type")
    if kind in ("response.completed", "response.incomplete", "response.failed"):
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


def _merge(whole: Json, part: Json) -> None:
    for name, value in part.items():
        name = "message" if name == "delta" else name
        if value is None:
            continue
        if name in ("choices", "tool_calls"):
            items = whole.setdefault(name, [])
            for item in value:
                known = next((known for known in items if known["index"] == item.get("index")), None)
                if known is None:
                    items.append(known := {"index": item.get("index")})
                _merge(known, item)
        elif isinstance(value, dict):
            _merge(whole.setdefault(name, {}), value)
        elif name == "token_ids":
            whole.setdefault(name, []).extend(value)
        elif name in _JOINED and isinstance(value, str):
            whole[name] = whole.get(name, "") + value
        elif value != "" or name not in whole:
            whole[name] = value
