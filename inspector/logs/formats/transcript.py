"""Whole conversations: fine-tuning `messages`, tau-bench `traj` and ShareGPT `conversations`."""

from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Message
from inspector.logs.fields import Fields, first, objects, unquoted
from inspector.logs.formats.content import Caveats, chat_message, role_of
from inspector.logs.formats.openai_chat import chat, read_messages, with_system
from inspector.logs.request import LOGGED_AT, Reply, Request

_TURN_KEYS = ("traj", "conversations", "conversation")
# Only a request has these, so with one of them a last assistant message is part of the prompt.
_REQUEST_KEYS = ("max_tokens", "max_completion_tokens", "stream", "add_generation_prompt", "response")


def matches(record: Fields) -> bool:
    if "messages" not in record:
        return any(isinstance(unquoted(record.get(key)), list) for key in _TURN_KEYS)
    if record.get("continue_final_message") is True or any(key in record for key in _REQUEST_KEYS):
        return False
    listed = record["messages"]
    # `objects` would check every message, which the format that reads them does anyway.
    last = listed[-1:] if isinstance(listed, list) and listed and isinstance(listed[-1], dict) else listed
    return any(role_of(message) == "assistant" for message in objects(last, "messages")[-1:])


def read(record: Fields) -> list[Request]:
    """One request for each assistant turn, with that turn as its output."""
    caveats: Caveats = set()
    key = next((key for key in ("messages", *_TURN_KEYS) if key in record), "messages")
    turns = objects(record.get(key), key)
    if any("from" in turn for turn in turns):
        messages = [
            {**_sharegpt(turn, f"{key}[{at}]", caveats), LOGGED_AT: f"{key}[{at}].value"}
            for at, turn in enumerate(turns)
        ]
    else:
        messages = read_messages(turns, key, caveats)
    messages = with_system(record, messages, caveats)
    whole = chat(record, messages, caveats)
    requests = [
        Request(replace(whole, messages=whole.messages[:at]), output=Reply(message), caveats=tuple(caveats))
        for at, message in enumerate(messages)
        if at and message.get("role") == "assistant"
    ]
    # With no reply yet, it is a single request.
    return requests or [Request(whole, caveats=tuple(caveats))]


def _sharegpt(turn: Fields, where: str, caveats: Caveats) -> Message:
    speaker, value = str(turn.get("from", "")).lower(), first(turn, "value", "text", "content")
    if not speaker:
        raise RequestError(f"{where} has no 'from'.")
    if speaker != "function_call":
        return chat_message({"role": speaker, "content": value}, where, caveats)
    calls = unquoted(value)
    if isinstance(calls, str):
        # Not JSON, so it stays what the model wrote.
        return {"role": "assistant", "content": calls}
    calls = calls if isinstance(calls, list) else [calls]
    return chat_message({"role": "assistant", "tool_calls": calls}, where, caveats)
