"""A shortcut for the commonest record: a chat whose messages each have a role and a string, and nothing else.

Such messages cannot change which format a record is in. So `table` detects and reads it with only its first and last
message, and the others are put back here. If it has only the usual fields, detection is skipped altogether.
"""

from functools import cache
from operator import eq
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat, Message
from inspector.logs.formats.openai_chat import BILLING_HEADER
from inspector.logs.request import LOGGED_AT, Request

_ROLES = {"user": "user", "assistant": "assistant"}
_FIRST_ROLES = _ROLES | {"system": "system"}
# No format is detected by these, and none of them reaches the prompt.
_USUAL = frozenset(
    {"messages", "model", "timestamp", "user", "session_id", "cache_salt", "duration_ms", "ttft_ms", "output_length"}
    | {"max_tokens", "temperature", "top_p", "seed", "stream"}
)
_NEVER_NULL = frozenset({str, list, int, float, bool})


def messages_of(record: Any) -> list[Message] | None:
    """Its messages, as `openai_chat` would read them. None unless all are plain and a user's is last."""
    if type(record) is not dict or type(given := record.get("messages")) is not list:
        return None
    try:
        messages = [
            {
                "role": (_ROLES if at else _FIRST_ROLES)[message["role"]],
                "content": message["content"],
                LOGGED_AT: _place(at),
            }
            for at, message in enumerate(given)
            if len(message) == 2 and type(message["content"]) is str
        ]
    except (KeyError, TypeError):
        return None
    return messages if 0 < len(messages) == len(given) and messages[-1]["role"] == "user" else None


def is_usual(record: dict[str, Any]) -> bool:
    """Whether those messages are all of its prompt, and it is an OpenAI body whose fields need no tidying."""
    values = record.values()
    return (
        _USUAL.issuperset(record)
        and _NEVER_NULL.issuperset(map(type, values))
        and all(map(eq, values, values))
        and not str(record.get("model")).startswith("claude")
        and not record["messages"][0]["content"].startswith(BILLING_HEADER)
    )


def first_and_last(record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "messages": [record["messages"][0], record["messages"][-1]]}


def with_middle(request: Request, messages: list[Message]) -> Request:
    """Puts the other messages back into a request that was read from the first and last."""
    chat = request.prompt
    assert isinstance(chat, Chat)
    return replace(request, prompt=replace(chat, messages=(*chat.messages[:-1], *messages[1:])))


@cache
def _place(at: int) -> str:
    return f"messages[{at}].content"
