"""Text that varies stands before text that does not: a value such as a clock, or a question before its document."""

from msgspec.structs import replace

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import newest_first
from inspector.diagnosis.causes.changed_text import value_advice, value_name_of
from inspector.diagnosis.causes.value_names import LONG_TEXT, looks_like_value, title_of
from inspector.diagnosis.difference import Difference, Side
from inspector.diagnosis.document import RAW, SYSTEM_ROLES, list_marker
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.fixes.moving import MOVE_CONTENT, MOVE_VALUE

_ONE_LINE = 200
# Fixed text is worth a change from this many bytes in a row, or from fewer if it outweighs the text before it.
LONG_RUN = 600
_SHORT_RUN = 120
# With less fixed text than this for each place that varies, it is a form that is filled in, such as a record.
_FOR_EACH_PLACE = 300


def hides_fixed_text(difference: Difference) -> bool:
    """False for the repeats that come with any content: the keys of a record, a footer, the start of a log line."""
    runs = difference.runs
    longest = max(repeated for _, repeated in runs)
    outweighs = difference.repeated >= max(sum(own for own, _ in runs), _FOR_EACH_PLACE * (len(runs) - 1))
    return longest >= LONG_RUN or (longest >= _SHORT_RUN and outweighs)


def detect(difference: Difference) -> Cause:
    old, new = difference.old, difference.new
    changes = [side.rest[0][1].text if difference.tail else side.first_change for side in (old, new)]
    size = max(map(len, changes))
    following = [(text_field, piece) for (text_field, piece), kept in zip(new.rest, new.kept, strict=True) if kept]
    if new.text_field.role in SYSTEM_ROLES:
        is_value = size <= LONG_TEXT or not any(text_field is new.text_field for text_field, _ in following)
    else:
        # With a question of its own at the end, what varies at the front is not the question.
        asks_later = not new.kept[-1] and not old.kept[-1] and size <= _ONE_LINE
        is_value = asks_later or looks_like_value(*changes)
    evidence = excerpts(_quoted(old), _quoted(new))
    notes = _varying(old, new, difference.tail) | _varying(new, old, difference.tail)
    anchors = (difference.before, following[0][1].key if following else "")
    title = "Fixed text follows changing text"
    advice = "Put the fixed text first and the changing text after it: KV is valid only where it was computed."
    found = Cause(
        "content_moved",
        new.text_field.where,
        title,
        advice,
        evidence,
        (MOVE_CONTENT,),
        notes,
        "varying",
        anchors,
        may_be_chance=True,
    )
    if listed := newest_first.entries(difference):
        title, advice = "A list grows at its top", "List the oldest entry first, and add each new one at the end."
        return replace(found, title=title, advice=advice, fixes=(newest_first.OLDEST_FIRST,), notes=notes | listed)
    if _is_an_entry(difference):
        advice = "Put the fixed text first, and the list that grows after it."
        return replace(found, title="A growing list stands before fixed text", advice=advice)
    if not is_value:
        return found
    name = value_name_of(evidence)
    advice = value_advice(name, "the prompt" if new.text_field.role == RAW else "the last message")
    return replace(
        found, kind="volatile_value", title=title_of(name), advice=advice, fixes=(MOVE_VALUE,), value_name=name
    )


def _is_an_entry(difference: Difference) -> bool:
    """Whether the prompt only gained lines that begin like the one before them, as a list of steps does."""
    added, text = difference.new.first_change, difference.new.text_field.text
    if difference.old.changed or not list_marker(added):
        return False
    return list_marker(text[: text.find(added)].rstrip().rpartition("\n")[2]) == list_marker(added)


def _quoted(side: Side) -> str:
    """What differs, with some of the stable text after it. Where several lines differ, the first is evidence enough."""
    first = side.changed[:1] if side.changed and side.changed[0].text.endswith("\n") else side.changed
    following = [
        piece.text for text_field, piece in side.rest[len(first) : len(first) + 3] if text_field is side.text_field
    ]
    if len(first) < len(side.changed):
        return first[0].text + "…"
    return "".join([*(piece.text for piece in first), *following])


def _varying(own: Side, other: Side, tail: int) -> frozenset[str]:
    """Its own pieces, in the message where it parts, that have stable text somewhere after them."""
    theirs = {piece.key for _, piece in other.rest}
    system = own.text_field.role in SYSTEM_ROLES
    end = max((at for at, kept in enumerate(own.kept) if kept), default=1 if tail else 0)
    return frozenset(
        piece.key
        for text_field, piece in own.rest[: None if system else end]
        if piece.key not in theirs
        and (text_field.role in SYSTEM_ROLES if system else text_field.message == own.text_field.message)
    )
