"""The chat template, or an argument to it, renders equal messages differently."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.token_break import TokenBreak
from inspector.logs.request import Prompt


def arguments(old: Chat, new: Chat, at: TokenBreak) -> Cause | None:
    """None if they are equal, or if the template prints nothing else for them before the prompts part anyway."""
    was, now = old.template_kwargs, new.template_kwargs
    if was == now:
        return None
    shared = at.shared_if(replace(new, template_kwargs=was))
    if shared is not None and shared <= at.at:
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


def rendering(new: Chat, at: TokenBreak) -> Cause:
    """`new` is the later request with the same messages as the earlier one."""
    found = Cause(
        "template",
        "chat template",
        "The template renders the same messages differently",
        "Your messages are not at fault: use a chat template that renders earlier text the same way each time.",
        at.evidence,
    )
    if "think" in found.evidence[0].before[-8:] + found.evidence[0].changed:
        found = replace(found, title="The template drops the think block from earlier turns")
    if setting := _steadying_switch(new, at):
        advice = f"Your messages are not at fault: send {setting} in chat_template_kwargs, which keeps earlier turns."
        return replace(found, advice=advice, fixes=(_SET_ARGUMENTS,), notes=frozenset({setting}))
    return found


def _steadying_switch(new: Chat, at: TokenBreak) -> str | None:
    """A variable of the template, as JSON, that changes only how the history is rendered, and so that it matches."""
    old = at.old.request.prompt
    if not isinstance(old, Chat) or not at.encoder.tokenizes(at.old.request):
        return None
    template = at.encoder.templates.choose(new)[0]
    steady = (one for one in template.history_switches if at.would_continue(_with(old, one), _with(new, one)))
    return next(map(json.dumps, steady), None)


def _with(chat: Chat, arguments: Mapping[str, Any]) -> Chat:
    return replace(chat, template_kwargs={**chat.template_kwargs, **arguments})


def _set_arguments(traffic: Traffic) -> list[Prompt]:
    setting = json.loads(min(traffic.notes))
    return [_with(r.prompt, setting) if isinstance(r.prompt, Chat) else r.prompt for r in traffic.requests]


def _pin_arguments(traffic: Traffic) -> list[Prompt]:
    """The arguments that vary get the values that most requests have."""
    prompts = [request.prompt for request in traffic.requests]

    def arguments_of(chat: Chat, *, varying: bool) -> dict[str, Any]:
        return {name: value for name, value in chat.template_kwargs.items() if (name in traffic.notes) == varying}

    used = Counter(json.dumps(arguments_of(p, varying=True)) for p in prompts if isinstance(p, Chat))
    usual = json.loads(used.most_common(1)[0][0])
    return [
        replace(p, template_kwargs=arguments_of(p, varying=False) | usual) if isinstance(p, Chat) else p
        for p in prompts
    ]


_SET_ARGUMENTS = Fix(_set_arguments, Stage.NORMALISE, Effect.SETTINGS)
_PIN_ARGUMENTS = Fix(_pin_arguments, Stage.NORMALISE, Effect.SETTINGS)
