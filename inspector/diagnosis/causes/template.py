"""The chat template, or an argument to it, renders equal messages differently."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.document import rewrite_chats
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.parting import TokenBreak
from inspector.logs.request import Prompt


def arguments(old: Chat, new: Chat, token_break: TokenBreak) -> Cause | None:
    """None if they are equal, or if the template prints nothing else for them before the prompts part anyway."""
    was, now = old.template_kwargs, new.template_kwargs
    if was == now:
        return None
    shared = token_break.shared_if(replace(new, template_kwargs=was))
    if shared is not None and shared <= token_break.position:
        return None
    names = [name for name in {**was, **now} if was.get(name) != now.get(name)]
    evidence = excerpts(*(json.dumps({name: side.get(name) for name in names})[1:-1] for side in (was, now)))
    if "reasoning_effort" in names:
        where, title = "reasoning_effort", "The reasoning effort changes, and the template prints it early"
    else:
        where, title = "chat_template_kwargs", "A template argument changes, and with it the start of the prompt"
    advice = "Choose one value, and keep it: above all, within a conversation."
    fixes, notes = (_PIN_ARGUMENTS,), frozenset(names)
    return Cause("template", where, title, advice, evidence, fixes, notes, mechanism="template arguments")


def rendering(new: Chat, token_break: TokenBreak) -> Cause:
    """`new` is the later request with the same messages as the earlier one."""
    found = Cause(
        "template",
        "chat template",
        "The template renders the same messages differently",
        "Your messages are not at fault: use a chat template that renders earlier text the same way each time.",
        token_break.evidence,
    )
    if "think" in found.evidence[0].before[-8:] + found.evidence[0].changed:
        found = replace(found, title="The template drops the think block from earlier turns")
    if setting := _steadying_switch(new, token_break):
        advice = f"Your messages are not at fault: send {setting} in chat_template_kwargs, which keeps earlier turns."
        return replace(found, advice=advice, fixes=(_SET_ARGUMENTS,), notes=frozenset({setting}))
    return found


def _steadying_switch(new: Chat, token_break: TokenBreak) -> str | None:
    """A template argument, as JSON, that changes only how the history is rendered, and makes the two turns match."""
    old = token_break.old.request.prompt
    if not isinstance(old, Chat) or not token_break.encoder.tokenizes(token_break.old.request):
        return None
    template = token_break.encoder.templates.choose(new)[0]
    for switch in template.history_switches:
        if token_break.would_continue(_with(old, switch), _with(new, switch)):
            return json.dumps(switch)
    return None


def _with(chat: Chat, arguments: Mapping[str, Any]) -> Chat:
    return replace(chat, template_kwargs={**chat.template_kwargs, **arguments})


def _set_arguments(traffic: Traffic) -> list[Prompt]:
    setting = json.loads(min(traffic.notes))
    return rewrite_chats(traffic.requests, lambda chat: _with(chat, setting))


def _pin_arguments(traffic: Traffic) -> list[Prompt]:
    """The arguments that vary get the values that most requests have."""
    chats = [request.prompt for request in traffic.requests if isinstance(request.prompt, Chat)]

    def arguments_of(chat: Chat, *, varying: bool) -> dict[str, Any]:
        return {name: value for name, value in chat.template_kwargs.items() if (name in traffic.notes) == varying}

    used = Counter(json.dumps(arguments_of(chat, varying=True)) for chat in chats)
    usual = json.loads(used.most_common(1)[0][0])
    return rewrite_chats(traffic.requests, lambda c: replace(c, template_kwargs=arguments_of(c, varying=False) | usual))


_SET_ARGUMENTS = Fix(_set_arguments, Stage.NORMALISE, Effect.SETTINGS)
_PIN_ARGUMENTS = Fix(_pin_arguments, Stage.NORMALISE, Effect.SETTINGS)
