"""OpenAI Responses bodies, converted as vLLM's endpoint converts them."""

from engine.text.chat import Message
from inspector.logs.fields import Fields, at_path, objects
from inspector.logs.formats.content import Caveats, as_json, content, tool_call
from inspector.logs.formats.openai_chat import chat, system_messages
from inspector.logs.request import LOGGED_AT, Caveat, Link, Request

NO_HISTORY = Caveat(
    "The history is on the server (previous_response_id, conversation, item_reference or thread) and not all in the "
    "log, so these prompts are shorter than they were, and hit less.",
    partial=True,
)
_STORED_PROMPT = Caveat("`prompt` names a stored prompt, which the log lacks.", partial=True)


def matches(record: Fields) -> bool:
    if isinstance(record.get("input"), list):
        return any(isinstance(item, dict) for item in record["input"]) or "instructions" in record or _continues(record)
    if "instructions" in record or _continues(record):
        return "input" in record
    # With its output beside it, a bare input is a flat trace's prompt.
    return "input" in record and ("model" in record or "tools" in record) and not isinstance(record.get("output"), str)


def read(record: Fields) -> list[Request]:
    caveats: Caveats = set()
    if isinstance(record.get("prompt"), dict):
        caveats.add(_STORED_PROMPT)
    messages = system_messages(record, ("instructions",), caveats)
    given = record.get("input", [])
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "input")
    messages += convert(items, "input", caveats)
    if link := _link(record, items):
        caveats.add(NO_HISTORY)
    if effort := at_path(record, "reasoning.effort"):
        record = {**record, "reasoning_effort": effort}
    return [Request(chat(record, messages, caveats), link=link, caveats=tuple(caveats))]


def _link(record: Fields, items: list[Fields]) -> Link | None:
    refers = any(map(is_reference, items))
    if not (refers or _continues(record)):
        return None
    parent, conversation = (
        record.get("previous_response_id"),
        at_path(record, "conversation.id") or record.get("conversation"),
    )
    return Link(
        str(parent) if parent else None,
        str(conversation) if conversation else None,
        items=tuple(items) if refers else (),
    )


def is_reference(item: Fields) -> bool:
    return item.get("type") == "item_reference" or (len(item) == 1 and "id" in item)


def convert(items: list[Fields], where: str, caveats: Caveats) -> list[Message]:
    """An assistant's reasoning, text and calls are separate items, and one message."""
    messages: list[Message] = []

    def assistant(without: str | None = None) -> Message:
        if not messages or messages[-1].get("role") != "assistant" or without in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for at, item in enumerate(items):
        here = f"{where}[{at}]"
        match "item_reference" if is_reference(item) else item.get("type", "message"):
            case "item_reference":
                assistant(without="content")["content"] = as_json(item, set())
            case "message" if item.get("role") == "assistant":
                assistant(without="content")["content"] = content(item.get("content"), f"{here}.content", caveats)
            case "message":
                messages.append({"role": item.get("role"), "content": content(item.get("content"), here, caveats)})
            case "function_call" | "custom_tool_call":
                arguments = item.get("arguments", {"input": item["input"]} if "input" in item else None)
                call = tool_call(item.get("call_id"), item.get("name"), arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                output = content(item.get("output"), f"{here}.output", caveats)
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case "reasoning":
                text = at_path(item, "content[0].text") or at_path(item, "summary[0].text") or ""
                hidden = "encrypted_content" in item
                assistant(without="reasoning")["reasoning"] = as_json(item, caveats) if hidden else str(text)
            case _:
                assistant(without="content")["content"] = as_json(item, caveats)
        messages[-1].setdefault(LOGGED_AT, f"{here}.output" if "output" in item else f"{here}.content")
    return messages


def _continues(record: Fields) -> bool:
    return bool(record.get("previous_response_id") or record.get("conversation"))
