"""OpenAI chat bodies."""

from collections.abc import Mapping
from typing import Any

from engine.errors import RequestError
from engine.text.chat import Chat, Message, content_text
from inspector.logs.fields import Fields, fields, first, unquoted
from inspector.logs.formats.content import Caveats, chat_message, content, each_once, tools
from inspector.logs.request import LOGGED_AT, Caveat, Request

BILLING_HEADER = "x-anthropic-billing-header"
_KEPT_HEADER = Caveat(
    f"The system prompt begins with {BILLING_HEADER}. It is counted here; vLLM 0.35 removes it.", estimate=False
)


def matches(record: Fields) -> bool:
    return "messages" in record


def read(record: Fields) -> list[Request]:
    caveats: Caveats = set()
    messages = with_system(record, read_messages(record.get("messages"), "messages", caveats), caveats)
    if any(content_text(one["content"]).startswith(BILLING_HEADER) for one in messages if one["role"] == "system"):
        caveats.add(_KEPT_HEADER)
    return [Request(chat(record, messages, caveats), caveats=tuple(caveats))]


def read_messages(value: object, where: str, caveats: Caveats) -> list[Message]:
    return each_once(value, where, caveats, _message)


def _message(given: Fields, where: str, caveats: Caveats) -> list[Message]:
    return [chat_message(given, where, caveats)]


def with_system(record: Fields, messages: list[Message], caveats: Caveats) -> list[Message]:
    return system_messages(record, ("system", "system_prompt"), caveats) + messages


def system_messages(record: Fields, keys: tuple[str, ...], caveats: Caveats) -> list[Message]:
    """The system prompt that stands beside the messages, under the first of `keys` that the record has."""
    key = next((key for key in keys if record.get(key)), None)
    return [{"role": "system", "content": content(record[key], key, caveats), LOGGED_AT: key}] if key else []


def with_effort(arguments: Mapping[str, Any], effort: object) -> dict[str, Any]:
    """A template's arguments, as vLLM sets them for a reasoning effort."""
    return {"enable_thinking": effort != "none", **arguments, "reasoning_effort": effort}


def chat(record: Fields, messages: list[Message], caveats: Caveats) -> Chat:
    """The messages, with everything else in the record that reaches the template."""
    if not messages:
        raise RequestError("The request has no messages.")
    kwargs = fields(unquoted(record.get("chat_template_kwargs", {})), "chat_template_kwargs")
    if "reasoning_effort" in record:
        kwargs = with_effort(kwargs, record["reasoning_effort"])
    if "documents" in record:
        kwargs["documents"] = record["documents"]
    return Chat(
        messages=tuple(messages),
        tools=tools(first(record, "tools", "functions"), caveats),
        template_kwargs=kwargs,
        add_generation_prompt=record.get("add_generation_prompt") is not False,
        continue_final_message=record.get("continue_final_message") is True,
    )
