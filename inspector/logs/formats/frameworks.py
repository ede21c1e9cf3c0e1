"""How gateways, SDKs, tracers and frameworks rearrange a request, undone before its format is detected.

Gemini, OpenTelemetry and Vercel's SDK keep calls and results as parts of a message. LangChain has classes of its own.
Their messages are brought into OpenAI's chat shape.
"""

import json
from typing import Any

from engine.text.shared import once
from inspector.logs.fields import Fields, fields, first, mapping, objects, unquoted
from inspector.logs.formats.content import text_part, tool_call
from inspector.logs.request import Caveat

# Where they keep the request's other parameters, tools and salts among them.
PARAMETERS = ("model_parameters", "optional_params", "invocation_params", "extra_body", "extra_json")
_ALIASES = {
    "system_message": "system_prompt",
    "request_body": "request",
    "response_body": "response",
    "proxy_server_request": "request",
}
_REARRANGED = frozenset({*PARAMETERS, *_ALIASES, "input", "prompt"})
# These change the prompt on a server, and nothing here reads them.
_UNREAD = ("history", "chat_history", "images", "tool_config", "chat_template", "truncate_prompt_tokens", "suffix")

_CALLS = ("tool_call", "tool-call")
_RESULTS = ("tool_call_response", "tool-result")
_GEMINI_MEDIA = ("inline_data", "file_data")
_LANGCHAIN_ROLES = ("human", "ai", "system", "tool")


def plain_record(record: Fields) -> Fields:
    if "custom_id" in record and (result := mapping(record.get("result"))):
        # A line of the results of an Anthropic batch.
        record = {"response": result.get("message", result), **record}
    if not _REARRANGED.isdisjoint(record) or record.get("messages") == {}:
        record = _in_place(record)
    messages = unquoted(record.get("messages"))
    if isinstance(messages, list) and any(map(is_framework_message, messages)):
        messages, tools = _split_tools(messages)
        record = {**record, "messages": plain_messages(messages)}
        if tools:
            record.setdefault("tools", tools)
    return record


def _in_place(record: Fields) -> Fields:
    record = {**{_ALIASES[key]: value for key, value in record.items() if key in _ALIASES}, **record}
    for key in PARAMETERS:
        if isinstance(inner := unquoted(record.get(key)), dict):
            record = {**fields(inner, key), **record}
    if record.get("messages") == {}:
        del record["messages"]
    for key in ("input", "prompt"):
        if "messages" not in record and _is_chat(record.get(key)):
            record["messages"] = unquoted(record.pop(key))
            if "instructions" in record:
                record.setdefault("system_prompt", record["instructions"])
    return record


def _is_chat(value: object) -> bool:
    """Chat messages under another name. A plain list under `input` is the same as a Responses body either way."""
    messages = unquoted(value)
    if not isinstance(messages, list) or not messages:
        return False
    if any(map(is_framework_message, messages)):
        return True
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        return False
    return isinstance(value, str) or any(m.get("tool_calls") or m["role"] == "tool" for m in messages)


def unread(record: Fields) -> list[Caveat]:
    if record.keys().isdisjoint(_UNREAD):
        return []
    return [
        Caveat(f"'{key}' changes the prompt on a server, and is not read here.") for key in _UNREAD if record.get(key)
    ]


@once
def is_framework_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    if "parts" in message or "additional_kwargs" in message or "lc" in message:
        return True
    if "role" not in message:
        return message.get("type") in _LANGCHAIN_ROLES
    content = message.get("content")
    if isinstance(content, list):
        return any(isinstance(part, dict) and part.get("type") in (*_CALLS, *_RESULTS) for part in content)
    return isinstance(content, dict) and _tool_in(message) is not None


def _split_tools(messages: list[Any]) -> tuple[list[Any], list[Any]]:
    """Langfuse's handler for LangChain logs tool definitions as last messages, where the model did not see them."""
    end = len(messages)
    while end and _tool_in(messages[end - 1]):
        end -= 1
    return messages[:end], list(map(_tool_in, messages[end:]))


def _tool_in(message: Any) -> Any:
    if not isinstance(message, dict) or message.get("role") != "tool" or message.get("tool_call_id"):
        return None
    tool = message.get("content")
    is_definition = isinstance(tool, dict) and not {"function", "input_schema", "parameters"}.isdisjoint(tool)
    return tool if is_definition else None


def plain_messages(messages: list[Any]) -> list[Fields]:
    """Each tool result becomes a message of its own, before the rest."""
    return [plain for message in objects(messages, "messages") for plain in _from_parts(_from_langchain(message))]


def _from_langchain(message: Fields) -> Fields:
    if "lc" in message or ("role" not in message and "data" in message):
        name = message["id"][-1] if isinstance(message.get("id"), list) and message["id"] else message.get("type")
        message = {"type": str(name).partition("Message")[0].lower(), **mapping(first(message, "kwargs", "data"))}
    extra = mapping(message.get("additional_kwargs"))
    plain = {**extra, **message, "role": first(message, "role", "type")}
    # Those in `additional_kwargs` are as the provider wrote them.
    if calls := extra.get("tool_calls") or message.get("tool_calls"):
        plain["tool_calls"] = list(map(_langchain_call, objects(calls, "tool_calls")))
    return plain


def _langchain_call(call: Fields) -> Fields:
    return call if "function" in call else tool_call(call.get("id"), call.get("name"), first(call, "args", "arguments"))


def _from_parts(message: Fields) -> list[Fields]:
    given = message["content"] if message.get("content") else message.get("parts")
    if "parts" in message and isinstance(given, dict):
        given = [given]
    if not isinstance(given, list):
        return [message]
    results, calls, reasoning, parts = list[Fields](), list[Fields](), "", list[Any]()
    for item in given:
        part = text_part(item) if isinstance(item, str) else fields(item, "A message's part")
        kind = part.get("type")
        if "function_call" in part or kind in _CALLS:
            call = mapping(part.get("function_call")) or part
            name, arguments = first(call, "name", "tool_name"), first(call, "args", "arguments", "input")
            calls.append(tool_call(first(call, "id", "tool_call_id"), name, arguments or {}))
        elif "function_response" in part or kind in _RESULTS:
            results.append(_result(mapping(part.get("function_response")) or part))
        elif part.get("thought") is True or kind in ("reasoning", "thinking"):
            reasoning += str(first(part, "text", "content", "thinking") or "")
        elif medium := first(part, *_GEMINI_MEDIA) or (part if kind in ("blob", "uri") else None):
            parts.append({"type": "file", "source": medium})
        elif kind is None and "text" in part and parts and message.get("role") == "model" and "text" in parts[-1]:
            # A streamed reply comes in many parts, which are one text.
            parts[-1] = text_part(f"{parts[-1]['text']}{part['text']}")
        elif part.keys() - {"thought_signature"}:
            parts.append(part)
    if results and not (parts or calls):
        return results
    plain = {key: value for key, value in message.items() if key != "parts"}
    plain |= {"role": message.get("role") or "user", "content": _content(parts)}
    if calls:
        plain["tool_calls"] = calls
    if reasoning:
        plain["reasoning"] = reasoning
    return [*results, plain]


def _content(parts: list[Fields]) -> object:
    is_single = len(parts) == 1 and parts[0].get("type", "text") == "text"
    text = first(parts[0], "text", "content") if is_single else None
    return text if isinstance(text, str) else parts or ""


def _result(part: Fields) -> Fields:
    value = first(part, "response", "result", "output")
    if part.get("type") == "tool-result" and isinstance(unquoted(value), dict) and "value" in mapping(value):
        value = mapping(value)["value"]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {"role": "tool", "tool_call_id": first(part, "id", "tool_call_id", "name"), "content": text}
