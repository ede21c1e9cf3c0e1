"""How gateways, SDKs and tracers rearrange a request, undone before its format is detected."""

from inspector.logs.fields import Fields, fields, unquoted
from inspector.logs.formats import frameworks
from inspector.logs.request import Caveat

# Where they keep the request's other parameters, tools and salts among them.
_PARAMETERS = ("model_parameters", "optional_params", "invocation_params", "extra_body", "extra_json")
_ALIASES = {
    "system_message": "system_prompt",
    "request_body": "request",
    "response_body": "response",
    "proxy_server_request": "request",
}
_REARRANGED = frozenset({*_PARAMETERS, *_ALIASES, "input", "prompt"})
# These change the prompt on a server, and nothing here reads them.
_UNREAD = ("history", "chat_history", "images", "tool_config", "chat_template", "truncate_prompt_tokens", "suffix")


def plain_record(record: Fields) -> Fields:
    if not _REARRANGED.isdisjoint(record) or record.get("messages") == {}:
        record = _in_place(record)
    messages = unquoted(record.get("messages"))
    if isinstance(messages, list) and any(map(frameworks.is_framework_message, messages)):
        messages, tools = frameworks.split_tools(messages)
        record = {**record, "messages": frameworks.plain_messages(messages)}
        if tools:
            record.setdefault("tools", tools)
    return record


def _in_place(record: Fields) -> Fields:
    record = {**{_ALIASES[key]: value for key, value in record.items() if key in _ALIASES}, **record}
    for key in _PARAMETERS:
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
    if any(map(frameworks.is_framework_message, messages)):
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
