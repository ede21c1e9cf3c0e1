"""The causes of one request's break from its relative.

Tools, system messages and the conversation are compared apart, so that one fault does not hide another.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import tools, varying
from inspector.diagnosis.causes.table import classify
from inspector.diagnosis.difference import LEAST_RUN, Difference, difference
from inspector.diagnosis.document import SYSTEM_ROLES, Slot, pieces, size_of, slots, squeeze
from inspector.diagnosis.excerpt import Excerpt, excerpts
from inspector.logs.request import Request

# Two system prompts longer than this, with nothing in common, belong to two applications.
_SHORT_SYSTEM = 300
# It ends a side, so that text added to the end of a system prompt is a difference too.
_END = Slot("", "end", "\0", editable=False)


def compare(
    old: Request, new: Request, rendered: tuple[Excerpt, ...], matched: Callable[[], str]
) -> list[tuple[Cause, int]]:
    """Each cause, with the bytes of repeated text behind it.

    `rendered` quotes where their tokens part, and `matched` gives the text of the tokens before that.
    """
    old_system, old_rest = _zones(slots(old.prompt, old.output))
    new_system, new_rest = _zones(slots(new.prompt))
    old_tools, new_tools = (r.prompt.tools if isinstance(r.prompt, Chat) else () for r in (old, new))
    shared_tools = sum(len(tools.tool_text(tool)) for tool in new_tools)
    conversation = difference(old_rest, new_rest)
    # The conversation up to where it parts follows the system prompt and the tools, and is lost with them.
    behind = (
        _size(new_rest) - sum(piece.size for _, piece in conversation.new.rest) if conversation else _size(old_rest)
    )

    causes = []
    if system := difference([*old_system, _END], [*new_system, _END]):
        causes.append((_system_cause(system, old_system, new_system), system.repeated + behind + 1))
    if cause := tools.detect(old_tools, new_tools):
        causes.append((cause, shared_tools + behind + 1))
    if conversation and conversation.repeated >= LEAST_RUN:
        cause = classify(conversation)
        if not cause.anchors or varying.hides_fixed_text(conversation):
            causes.append((cause, conversation.repeated))
    if not causes and isinstance(old.prompt, Chat) and isinstance(new.prompt, Chat):
        equal = [*new_system, *new_rest[: new_rest.index(conversation.new.slot)]] if conversation else []
        if not conversation or _lacks(matched(), equal):
            causes.append((_template_cause(old.prompt, new.prompt, rendered), 1))
    return causes


def _zones(every: list[Slot]) -> tuple[list[Slot], list[Slot]]:
    end = next((at for at, slot in enumerate(every) if slot.role not in SYSTEM_ROLES), len(every))
    return every[:end], every[end:]


def _size(among: Sequence[Slot]) -> int:
    return sum(size_of(slot.text) for slot in among)


def _lacks(matched: str, equal: Sequence[Slot]) -> bool:
    """Whether the tokens part before the end of the messages that are the same in both."""
    last = next((slot for slot in reversed(equal) if slot.editable and len(slot.text) >= LEAST_RUN), None)
    # Words alone, as a template may escape the rest.
    return last is not None and _words(last.text)[-LEAST_RUN // 2 : -1] not in _words(matched)


def _words(text: str) -> str:
    return "".join(filter(str.isalnum, squeeze(text.replace("\\n", ""))))


def _system_cause(found: Difference, old: Sequence[Slot], new: Sequence[Slot]) -> Cause:
    if _END in (found.old.slot, found.new.slot):
        # One has a line at its end that the other lacks. Seen from the one that has it, that line varies.
        longer = found.old if found.new.slot is _END else found.new
        ended = replace(longer, rest=[(longer.slot, pieces("\0")[0])], kept=[False])
        cause = classify(Difference(longer, ended, found.before))
        return replace(cause, evidence=excerpts(*("".join(slot.text for slot in side) for side in (old, new))))
    cause = classify(found)
    old_keys = {piece.key for slot in old for piece in pieces(slot.text)}
    shared = found.tail + sum(piece.size for slot in new for piece in pieces(slot.text) if piece.key in old_keys)
    if shared < LEAST_RUN and min(_size(old), _size(new)) > _SHORT_SYSTEM and cause.anchors:
        advice = "These requests repeat text behind different system prompts; put what they share first."
        return Cause("diverged", cause.where, "Shared text behind different openings", advice, cause.evidence)
    return cause


def _template_cause(old: Chat, new: Chat, rendered: tuple[Excerpt, ...]) -> Cause:
    if old.template_kwargs != new.template_kwargs:
        title, advice = "Template arguments change the prompt", "Send the same template arguments in every request."
        return Cause("template", "chat_template_kwargs", title, advice, rendered)
    advice = "Your messages are not at fault: use a chat template that renders earlier text the same way each time."
    return Cause("template", "chat template", "The template renders the same messages differently", advice, rendered)
