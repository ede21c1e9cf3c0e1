"""A shortcut for the commonest record: a chat whose messages each have a role and a string, and nothing else.

Such messages cannot change which format a record is in. So it is told and read with only its first and last message,
and those between are put back here.
"""

from functools import cache
from sys import intern
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat, Message
from inspector.logs.request import LOGGED_AT, Request

_ROLES = {"user": "user", "assistant": "assistant"}


def middle_of(record: Any) -> list[Message] | None:
    """The messages between its first and its last, as they are read. None unless all of those are plain."""
    if type(record) is not dict or type(given := record.get("messages")) is not list or len(given) < 3:
        return None
    try:
        middle = [
            {"role": _ROLES[message["role"]], "content": intern(text), LOGGED_AT: _place(at)}
            for at, message in enumerate(given[1:-1], 1)
            if len(message) == 2 and type(text := message["content"]) is str
        ]
    except (KeyError, TypeError):
        return None
    ends_plainly = all(
        type(end) is dict and len(end) == 2 and type(end.get("content")) is str for end in given[:: len(given) - 1]
    )
    return middle if ends_plainly and len(middle) == len(given) - 2 else None


def without_middle(record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "messages": [record["messages"][0], record["messages"][-1]]}


def with_middle(request: Request, middle: list[Message]) -> Request:
    chat = request.prompt
    assert isinstance(chat, Chat)
    *opening, last = chat.messages
    messages = (*opening, *middle, {**last, LOGGED_AT: _place(len(middle) + 1)})
    return replace(request, prompt=replace(chat, messages=messages))


@cache
def _place(at: int) -> str:
    return f"messages[{at}].content"
