"""Gemini's generateContent bodies, and the arguments of its SDKs."""

from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.logs.fields import Fields, first, mapping, objects, unquoted
from inspector.logs.formats import frameworks, openai_chat
from inspector.logs.request import LOGGED_AT, Caveat, Request

_CACHED_CONTENT = Caveat("cachedContent names a prefix that the log lacks.", partial=True)


def matches(record: Fields) -> bool:
    contents = unquoted(record.get("contents"))
    # A file's or a document's text is often logged under this name.
    return isinstance(contents, list | dict) or (isinstance(contents, str) and "model" in record)


def read(record: Fields) -> list[Request]:
    place = "systemInstruction" if "system_instruction" in record else "config.system_instruction"
    record = {**mapping(record.get("config")), **record}
    system = [{**turn, "role": "system"} for turn in _turns(record.get("system_instruction"))]
    turns = [(place, turn) for turn in system]
    turns += [(f"contents[{at}].parts", turn) for at, turn in enumerate(_turns(record.get("contents")))]
    placed = [(where, one) for where, turn in turns for one in frameworks.plain_messages([turn])]
    messages = [one for _, one in placed]
    [request] = openai_chat.read({"messages": messages, "tools": _tools(record.get("tools") or [])})
    assert isinstance(request.prompt, Chat)
    for message, (where, _) in zip(request.prompt.messages, placed, strict=True):
        message[LOGGED_AT] = where
    return [replace(request, caveats=(*request.caveats, _CACHED_CONTENT)) if record.get("cached_content") else request]


def _turns(value: object) -> list[Fields]:
    """The SDKs also take a string, one part, or a list of either, for one turn of the user's."""
    items: list[Any] = value if isinstance(value, list) else [value] if value else []
    if all(isinstance(item, dict) and ("parts" in mapping(item) or "role" in mapping(item)) for item in items):
        return [{"role": "user", "parts": [], **mapping(item)} for item in items]
    return [{"role": "user", "parts": items}]


def _tools(value: object) -> list[Fields]:
    tools = []
    for tool in objects([value] if isinstance(value, dict) else value, "tools"):
        declared = tool.pop("function_declarations", [])
        for function in objects([declared] if isinstance(declared, dict) else declared, "functionDeclarations"):
            tools.append({**function, "parameters": first(function, "parameters", "parameters_json_schema")})
        # The rest are the provider's own, such as its search.
        tools += [{"type": name, "settings": settings} for name, settings in tool.items()]
    return tools
