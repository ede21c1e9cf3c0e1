"""Anthropic Messages bodies, converted as vLLM's endpoint converts them."""

from msgspec.structs import replace

from engine.text.chat import Message, content_text
from inspector.logs.fields import Fields, fields, objects
from inspector.logs.formats.content import Caveats, content, part_text, text_part, tool_call
from inspector.logs.formats.openai_chat import BILLING_HEADER, chat
from inspector.logs.request import LOGGED_AT, Request

_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


def matches(record: Fields) -> bool:
    if "messages" not in record:
        return False
    messages = objects(record["messages"], "messages")
    # A gateway sends Claude's traffic in OpenAI's shape.
    if any("tool_calls" in message or message.get("role") == "tool" for message in messages):
        return "system" in record
    blocks = (block for message in messages for block in _blocks(message.get("content"), "content"))
    return (
        "system" in record
        or any(block.get("type") in _OWN_BLOCKS for block in blocks)
        or any("input_schema" in tool for tool in objects(record.get("tools") or [], "tools"))
        or (str(record.get("model")).startswith("claude") and "max_tokens" in record and not _has_system(messages))
    )


def read(record: Fields) -> list[Request]:
    caveats: Caveats = set()
    system = _system(record.get("system"), "system", caveats)
    messages = list(system)
    for at, message in enumerate(objects(record.get("messages"), "messages")):
        messages += convert(message, f"messages[{at}].content", caveats)
    prompt = chat(record, messages, caveats)
    # A last assistant message is a prefill.
    if messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls"):
        prompt = replace(prompt, continue_final_message=True)
    whole = _system(record.get("system"), "system", caveats, drops_header=False)
    with_header = replace(prompt, messages=(*whole, *messages[len(system) :])) if whole != system else None
    return [Request(prompt, with_header=with_header, caveats=tuple(caveats))]


def convert(given: Fields, where: str, caveats: Caveats) -> list[Message]:
    """Each tool result becomes a message of its own, before the rest."""
    if given.get("role") == "system":
        return _system(given.get("content"), where, caveats)
    results: list[Message] = []
    message: Message = {key: value for key, value in given.items() if key in ("role", "tool_calls", "tool_call_id")}
    parts = []
    for at, block in enumerate(_blocks(given.get("content"), where)):
        match block.get("type"):
            case "tool_use":
                call = tool_call(block.get("id"), block.get("name"), block.get("input"))
                message["tool_calls"] = [*objects(message.get("tool_calls", []), "tool_calls"), call]
            case "tool_result":
                text = content_text(content(block.get("content"), f"{where}[{at}].content", caveats))
                results.append(
                    {"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": text, LOGGED_AT: where}
                )
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + str(block.get("thinking", ""))
            case _:
                parts.append(text_part(part_text(block, f"{where}[{at}]", caveats)))
    if results and not parts and "tool_calls" not in message:
        return results
    return [*results, {**message, LOGGED_AT: where, "content": parts[0]["text"] if len(parts) == 1 else parts}]


def _has_system(messages: list[Fields]) -> bool:
    return bool(messages) and messages[0].get("role") in ("system", "developer")


def _blocks(value: object, where: str) -> list[Fields]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [text_part(item) if isinstance(item, str) else fields(item, where) for item in items]


def _system(value: object, where: str, caveats: Caveats, *, drops_header: bool = True) -> list[Message]:
    texts = [part_text(block, where, caveats) for block in _blocks(value, where)]
    if isinstance(value, list) and drops_header:
        texts = [text for text in texts if not text.startswith(BILLING_HEADER)]
    return [{"role": "system", "content": "".join(texts), LOGGED_AT: where}] if any(texts) else []
