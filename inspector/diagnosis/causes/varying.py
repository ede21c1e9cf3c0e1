"""Text that varies stands before text that does not: a value such as a clock, or a question before its document."""

import re

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes.moving import move_to_end, put_last
from inspector.diagnosis.difference import Difference, Side
from inspector.diagnosis.document import RAW, SYSTEM_ROLES
from inspector.diagnosis.excerpt import differing, excerpts

# They only put a name to what was seen to vary.
_NAMES = (
    (re.compile(r"\d:\d\d|\b1[5-9]\d{8}"), "clock"),
    (re.compile(r"\d{4}[-/年]\d|\b\d\d?[./]\d\d?[./]\d{2,4}\b"), "date"),
    (re.compile(r"\b(?=[0-9a-f-]*\d)[0-9a-f-]{5,}\b", re.IGNORECASE), "id"),
    (re.compile(r"^\W*\d+\W*$"), "number"),
)
_SHORT_VALUE = 32
# Longer than this, varying text is content in its own right, such as retrieved passages.
_LONG_TEXT = 400
_ONE_LINE = 200
# Fixed text is worth a change from this many bytes in a row, or from fewer if it outweighs the text before it.
_LONG_RUN = 600
_SHORT_RUN = 120
# With less fixed text than this for each place that varies, it is a form that is filled in, such as a record.
_FOR_EACH_PLACE = 300


def hides_fixed_text(difference: Difference) -> bool:
    """False for the repeats that come with any content: the keys of a record, a footer, the start of a log line."""
    runs = difference.runs
    longest = max(repeated for _, repeated in runs)
    outweighs = difference.repeated >= max(sum(own for own, _ in runs), _FOR_EACH_PLACE * (len(runs) - 1))
    return longest >= _LONG_RUN or (longest >= _SHORT_RUN and outweighs)


def looks_like_value(old: str, new: str) -> bool:
    start, tail = differing(old, new)
    core = max(old[start : len(old) - tail], new[start : len(new) - tail], key=len)
    words = core.split()
    if max(len(old), len(new)) > _LONG_TEXT or new.rstrip().endswith(("?", "？")):
        return False
    return len(core) <= _SHORT_VALUE or sum(any(map(str.isdigit, word)) for word in words) >= 0.3 * len(words)


def detect(difference: Difference) -> Cause:
    old, new = difference.old, difference.new
    changes = [side.rest[0][1].text if difference.tail else side.first_change for side in (old, new)]
    size = max(map(len, changes))
    following = [(slot, piece) for (slot, piece), kept in zip(new.rest, new.kept, strict=True) if kept]
    if new.slot.role in SYSTEM_ROLES:
        is_value = size <= _LONG_TEXT or not any(slot is new.slot for slot, _ in following)
    else:
        # With a question of its own at the end, what varies at the front is not the question.
        asks_later = not new.kept[-1] and not old.kept[-1] and size <= _ONE_LINE
        is_value = asks_later or looks_like_value(*changes)
    evidence = excerpts(_quoted(old), _quoted(new))
    notes = _varying(old, new, difference.tail) | _varying(new, old, difference.tail)
    anchors = (difference.before, following[0][1].key if following else "")
    where = new.slot.where
    if not is_value:
        advice = "Put the fixed text first and the changing text after it: KV is valid only where it was computed."
        return Cause(
            "content_moved", where, "Fixed text follows changing text", advice, evidence, put_last, notes, anchors
        )
    values = [excerpt.changed for excerpt in evidence if excerpt.changed]
    name = next((name for pattern, name in _NAMES if values and all(map(pattern.search, values))), "value")
    end = "the prompt" if new.slot.role == RAW else "the last message"
    title = f"{'An' if name[0] in 'aeiou' else 'A'} {name} changes before stable text"
    advice = f"Move the varying text to the end of {end}, or leave it out."
    return Cause("volatile_value", where, title, advice, evidence, move_to_end, notes, anchors, name)


def _quoted(side: Side) -> str:
    """What differs, with some of the stable text after it. Where several lines differ, the first is evidence enough."""
    first = side.changed[:1] if side.changed and side.changed[0].text.endswith("\n") else side.changed
    following = [piece.text for slot, piece in side.rest[len(first) : len(first) + 3] if slot is side.slot]
    if len(first) < len(side.changed):
        return first[0].text + "…"
    return "".join([*(piece.text for piece in first), *following])


def _varying(own: Side, other: Side, tail: int) -> frozenset[str]:
    """Its own pieces, in the message where it parts, that have stable text somewhere after them."""
    theirs = {piece.key for _, piece in other.rest}
    system = own.slot.role in SYSTEM_ROLES
    end = max((at for at, kept in enumerate(own.kept) if kept), default=1 if tail else 0)
    return frozenset(
        piece.key
        for slot, piece in own.rest[: None if system else end]
        if piece.key not in theirs and (slot.role in SYSTEM_ROLES if system else slot.message == own.slot.message)
    )
