"""The causes of one request's break from its relative.

Tools, system messages and the conversation are compared apart, so that one fault does not hide another.
"""

from collections.abc import Sequence
from dataclasses import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import tools
from inspector.diagnosis.causes.table import classify
from inspector.diagnosis.difference import LEAST_RUN, Difference, difference
from inspector.diagnosis.document import SYSTEM_ROLES, Slot, pieces, slots
from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.logs.request import Request

# Two system prompts longer than this, with nothing in common, belong to two applications.
_SHORT_SYSTEM = 300
# It ends a side, so that text added to the end of a system prompt is a difference too.
_END = Slot("", "end", "\0", editable=False)


def compare(old: Request, new: Request, rendered: tuple[Excerpt, ...]) -> list[tuple[Cause, int]]:
    """Each cause, with the characters of repeated text behind it. `rendered` quotes where their tokens part."""
    old_system, old_rest = _zones(slots(old.prompt, old.output))
    new_system, new_rest = _zones(slots(new.prompt))
    old_tools, new_tools = (r.prompt.tools if isinstance(r.prompt, Chat) else () for r in (old, new))
    shared_tools = sum(len(tools.tool_text(tool)) for tool in new_tools)
    conversation = difference(old_rest, new_rest)
    # The conversation up to where it parts follows the system prompt and the tools, and is lost with them.
    behind = _chars(new_rest) - sum(len(p.text) for _, p in conversation.new.rest) if conversation else _chars(old_rest)

    causes = []
    if system := difference([*old_system, _END], [*new_system, _END]):
        causes.append((_system_cause(system, old_system, new_system), system.new.kept_chars + behind + 1))
    if cause := tools.detect(old_tools, new_tools):
        causes.append((cause, shared_tools + behind + 1))
    if conversation and conversation.new.kept_chars >= LEAST_RUN:
        causes.append((classify(conversation), conversation.new.kept_chars))
    if not causes and isinstance(old.prompt, Chat) and isinstance(new.prompt, Chat):
        causes.append((_template_cause(old.prompt, new.prompt, rendered), 1))
    return causes


def _zones(every: list[Slot]) -> tuple[list[Slot], list[Slot]]:
    end = next((at for at, slot in enumerate(every) if slot.role not in SYSTEM_ROLES), len(every))
    return every[:end], every[end:]


def _chars(among: Sequence[Slot]) -> int:
    return sum(len(slot.text) for slot in among)


def _system_cause(found: Difference, old: Sequence[Slot], new: Sequence[Slot]) -> Cause:
    old_keys = {piece.key for slot in old for piece in pieces(slot.text)}
    shared = sum(len(piece.text) for slot in new for piece in pieces(slot.text) if piece.key in old_keys)
    if _END in (found.old.slot, found.new.slot):
        # One has a line at its end that the other lacks. Seen from the one that has it, that line varies.
        longer = found.old if found.new.slot is _END else found.new
        cause = classify(Difference(longer, replace(longer, rest=[(longer.slot, pieces("\0")[0])], kept=[False])))
        return replace(cause, evidence=excerpts(*("".join(slot.text for slot in side) for side in (old, new))))
    cause = classify(found)
    unrelated = shared < LEAST_RUN and min(_chars(old), _chars(new)) > _SHORT_SYSTEM
    if unrelated and cause.kind in ("volatile_value", "content_moved"):
        advice = "These requests repeat text behind different system prompts; put what they share first."
        return Cause("diverged", cause.where, "Shared text behind different openings", advice, cause.evidence)
    return cause


def _template_cause(old: Chat, new: Chat, rendered: tuple[Excerpt, ...]) -> Cause:
    if old.template_kwargs != new.template_kwargs:
        title, advice = "Template arguments change the prompt", "Send the same template arguments in every request."
        return Cause("template", "chat_template_kwargs", title, advice, rendered)
    advice = "Your messages are not at fault: use a chat template that renders earlier text the same way each time."
    return Cause("template", "chat template", "The template renders the same messages differently", advice, rendered)
