"""The same example turns, each a question and its answer, in another order."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.causes.item_order import moved_items
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import TextField, squeeze, text_fields
from inspector.diagnosis.excerpt import excerpts
from inspector.logs.request import Prompt


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old, difference.new
    moved = moved_items(*(list(_turns(side.text_fields).values()) for side in (old, new)))
    if not moved:
        return None
    title, advice = "The same example turns, in another order", "Give the examples in one fixed order."
    evidence = excerpts(old.text_field.text, new.text_field.text)
    return Cause("unstable_order", new.text_field.where, title, advice, evidence, (_FIX,), moved, may_be_chance=True)


def _in_first_order(traffic: Traffic) -> list[Prompt]:
    """Turns take the order in which they first appeared."""
    rank: dict[str, int] = {}

    def ordered(chat: Chat) -> Chat:
        turns = {at: key for at, key in _turns(text_fields(chat)).items() if key in traffic.notes}
        messages = list(chat.messages)
        for place, at in zip(turns, sorted(turns, key=lambda at: rank.setdefault(turns[at], len(rank))), strict=True):
            messages[place : place + 2] = chat.messages[at : at + 2]
        return replace(chat, messages=tuple(messages))

    return [ordered(r.prompt) if isinstance(r.prompt, Chat) else r.prompt for r in traffic.requests]


def _turns(among: Sequence[TextField]) -> dict[int, str]:
    """By the question's place in the messages. An answer that calls a tool is not a whole turn."""
    calls = {text_field.message for text_field in among if not text_field.editable}
    return {
        asked.message: squeeze(f"{asked.text}\0{answer.text}")
        for asked, answer in pairwise(among)
        if (asked.role, answer.role) == ("user", "assistant") and answer.message not in calls
    }


_FIX = Fix(_in_first_order, Stage.NORMALISE, Effect.REORDERS)
