"""What a server's `/v1/messages` route does to a request, by what its chat template can take."""

from itertools import takewhile
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine.cache.kinds import Server
from engine.text.chat import Chat, Message, content_text
from inspector.logs.formats.openai_chat import with_effort
from inspector.logs.request import Caveat, MessagesApi

if TYPE_CHECKING:
    from engine.text.template import ChatTemplate

MERGED = Caveat(
    "The chat template takes a system message only first, so vLLM joins the later ones to it, and each new one "
    "makes the whole conversation miss. Send them as user text, or use a template that takes them in place.",
    estimate=False,
)


def as_served(chat: Chat, asked: MessagesApi, template: "ChatTemplate", server: Server) -> tuple[Chat, Caveat | None]:
    if asked.thinking_off:
        chat = replace(chat, template_kwargs=with_effort(chat.template_kwargs, template.effort_without_thinking))
    if not asked.has_inline_system:
        return chat, None
    if server is Server.SGLANG:
        return chat if template.keeps_inline_system else replace(chat, messages=_wrapped(chat.messages)), None
    if template.passes_vllms_trial:
        return chat, None
    system = [message for message in chat.messages if _is_system(message)]
    others = [message for message in chat.messages if not _is_system(message)]
    return replace(chat, messages=(_joined(system, ""), *others)), MERGED


def _is_system(message: Message) -> bool:
    return message.get("role") == "system"


def _joined(messages: list[Message], separator: str) -> Message:
    return {**messages[0], "content": separator.join(content_text(message["content"]) for message in messages)}


def _wrapped(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """SGLang adds a later system message to the turn before it, so the prefix survives."""
    leading = list(takewhile(_is_system, messages))
    kept = [_joined(leading, "\n")] if leading else []
    for message in messages[len(leading) :]:
        if not _is_system(message):
            kept.append(message)
            continue
        tagged = {"role": "user", "content": f"<system>\n{content_text(message['content'])}\n</system>"}
        kept.append(_joined([kept.pop(), tagged], "\n") if kept[-1].get("role") in ("user", "tool") else tagged)
    return tuple(kept)
