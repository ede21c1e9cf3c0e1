"""A conversation's earlier messages were dropped or changed."""

from collections.abc import Sequence

from msgspec.structs import replace

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.varying import looks_like_value
from inspector.diagnosis.difference import LEAST_RUN, Difference
from inspector.diagnosis.document import RAW, SYSTEM_ROLES, Slot, pieces
from inspector.diagnosis.excerpt import differing, excerpts

_VALUE_CHARS = 24
_ADVICE = "Only append to a conversation; when it must shrink, trim it in rare, large steps."


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old, difference.new
    # What was sent goes on where the new prompt does: the text before it is simply gone.
    dropped = new.kept[0] and not old.kept[0] and len(old.first_change) >= LEAST_RUN
    if new.slot.role == RAW:
        return _cause(difference, "Earlier text is dropped from the prompt") if dropped and _grew(difference) else None
    if new.slot.role in SYSTEM_ROLES or not any(slot.role == "assistant" for slot in new.slots):
        return None
    if _also_later(difference):
        advice = "Send earlier messages exactly as they were first sent: give a time as a date, and not as an age."
        return replace(_cause(difference, "A value changes in earlier messages"), advice=advice)
    if not _same_conversation(old.slots, new.slots):
        return None
    if any(slot.text == new.slot.text and slot.role == new.slot.role for slot, _ in old.rest):
        return _cause(difference, "Old messages are dropped from the conversation")
    if new.slot is new.slots[0] and looks_like_value(old.first_change, new.first_change):
        return None
    return _cause(difference, "An earlier message is rewritten")


def _also_later(difference: Difference) -> bool:
    """Whether a later message of the same role, which both have, has a changed value too."""
    old, new = difference.old, difference.new
    later = zip(*(side.slots[side.slots.index(side.slot) + 1 :] for side in (old, new)), strict=False)
    pairs = [(a.text, b.text) for a, b in later if a.role == b.role == new.slot.role and a.text != b.text]
    return _only_a_value(old.slot.text, new.slot.text) and any(_only_a_value(*pair) for pair in pairs)


def _only_a_value(old: str, new: str) -> bool:
    shared = sum(differing(old, new))
    return max(len(old), len(new)) - shared <= min(_VALUE_CHARS, shared)


def _same_conversation(old: Sequence[Slot], new: Sequence[Slot]) -> bool:
    """It still has some of the other's last turn. Prompts that only share example turns do not."""
    last_turn = max((slot.message for slot in old if slot.role == "user"), default=0)
    earlier = {piece.key for slot in old if slot.message < last_turn for piece in pieces(slot.text)}
    own = {piece.key for slot in old if slot.message >= last_turn for piece in pieces(slot.text)} - earlier
    return not own or any(piece.key in own for slot in new for piece in pieces(slot.text))


def _grew(difference: Difference) -> bool:
    """A sliding window keeps the old end, and adds to it. An optional paragraph would not."""
    return any(difference.old.kept[-3:]) and not difference.new.kept[-1] and all(difference.old.kept[-3:-1])


def _cause(difference: Difference, title: str) -> Cause:
    old, new = difference.old.slot, difference.new.slot
    return Cause("history_rewritten", new.where, title, _ADVICE, excerpts(old.text, new.text))
