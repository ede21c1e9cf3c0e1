"""Text that varies stands before text that does not: a clock, a question before its document, or a list's new entry."""

import re
from collections.abc import Sequence
from itertools import repeat

from msgspec.structs import replace

from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.causes.value_names import LONG_TEXT, looks_like_value, title_of, value_advice, value_name_of
from inspector.diagnosis.difference import Difference, Remainder
from inspector.diagnosis.document import RAW, SYSTEM_ROLES, list_marker, rewrite_fields, squeeze
from inspector.diagnosis.excerpt import excerpts, shared_items
from inspector.diagnosis.fixes.moving import MOVE_CONTENT, MOVE_VALUE
from inspector.logs.request import Prompt

_ONE_LINE = 200
# Fixed text is worth a change from this many bytes in a row, or from fewer if it outweighs the text before it.
LONG_RUN = 600
_SHORT_RUN = 120
# With less fixed text than this for each place that varies, it is a form that is filled in, such as a record.
_FOR_EACH_PLACE = 300
# A line with those that are indented under it. Its number belongs to its place, and stays there.
_ENTRY = re.compile(r"^(?:\d{1,3}[.)] )?(?P<text>\S.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)


def hides_fixed_text(runs: Sequence[int], varying: int) -> bool:
    """False for the repeats that come with any content: the keys of a record, a footer, the start of a log line.

    `runs` has the bytes of each run of repeated text, and `varying` those of all the text before and between them.
    """
    outweighs = sum(runs) >= max(varying, _FOR_EACH_PLACE * (len(runs) - 1))
    return max(runs) >= LONG_RUN or (max(runs) >= _SHORT_RUN and outweighs)


def if_costly(difference: Difference) -> Cause | None:
    fresh, repeated = zip(*difference.runs, strict=True)
    return detect(difference) if hides_fixed_text(repeated, sum(fresh)) else None


def detect(difference: Difference) -> Cause:
    old, new = difference.old, difference.new
    changes = [side.rest[0][1].text if difference.tail else side.first_change for side in (old, new)]
    size = max(map(len, changes))
    following = [(field, piece) for (field, piece), repeats in zip(new.rest, new.is_repeated, strict=True) if repeats]
    if new.field.role in SYSTEM_ROLES:
        is_value = size <= LONG_TEXT or not any(field is new.field for field, _ in following)
    else:
        # If the ends differ too, the question is there, and what varies at the front is a value.
        asks_later = not new.is_repeated[-1] and not old.is_repeated[-1] and size <= _ONE_LINE
        is_value = asks_later or looks_like_value(*changes)
    evidence = excerpts(_quoted(old), _quoted(new))
    notes = _varying(old, new, difference.tail) | _varying(new, old, difference.tail)
    anchors = (difference.before, following[0][1].key if following else "")
    title = "Fixed text follows changing text"
    advice = "Put the fixed text first and the changing text after it: KV is valid only where it was computed."
    found = Cause("content_moved", new.field.where, title, advice, evidence, (MOVE_CONTENT,), notes)
    found = replace(found, mechanism="varying", anchors=anchors, may_be_chance=True)
    if listed := _newest_first(difference):
        title, advice = "A list grows at its top", "List the oldest entry first, and add each new one at the end."
        return replace(found, title=title, advice=advice, fixes=(_OLDEST_FIRST,), notes=notes | listed)
    if _is_an_entry(difference):
        advice = "Put the fixed text first, and the list that grows after it."
        return replace(found, title="A growing list stands before fixed text", advice=advice)
    if not is_value:
        return found
    name = value_name_of(evidence)
    end = "the prompt" if new.field.role == RAW else "the last message"
    advice = value_advice(name, end, is_in_system=new.field.role in SYSTEM_ROLES)
    return replace(
        found, kind="volatile_value", title=title_of(name), advice=advice, fixes=(MOVE_VALUE,), value_name=name
    )


def _is_an_entry(difference: Difference) -> bool:
    """Whether the prompt only gained lines that begin like the one before them, as a list of steps does."""
    added, text = difference.new.first_change, difference.new.field.text
    if difference.old.changed or not list_marker(added):
        return False
    return list_marker(text[: text.find(added)].rstrip().rpartition("\n")[2]) == list_marker(added)


def _quoted(side: Remainder) -> str:
    """What differs, with some of the stable text after it. Where several lines differ, the first is evidence enough."""
    first = side.changed[:1] if side.changed and side.changed[0].text.endswith("\n") else side.changed
    following = [piece.text for field, piece in side.rest[len(first) : len(first) + 3] if field is side.field]
    if len(first) < len(side.changed):
        return first[0].text + "…"
    return "".join([*(piece.text for piece in first), *following])


def _varying(side: Remainder, other: Remainder, tail: int) -> frozenset[str]:
    """The keys of the pieces that only `side` has, in the message where the two part, with stable text after them."""
    other_keys = {piece.key for _, piece in other.rest}
    system = side.field.role in SYSTEM_ROLES
    end = max((at for at, repeats in enumerate(side.is_repeated) if repeats), default=1 if tail else 0)
    return frozenset(
        piece.key
        for field, piece in side.rest[: None if system else end]
        if piece.key not in other_keys
        and (field.role in SYSTEM_ROLES if system else field.message == side.field.message)
    )


def _newest_first(difference: Difference) -> frozenset[str]:
    """The entries of a list that grows at its top, as notes for the fix. Empty if there is no such list."""
    old, new = (list(_ENTRY.finditer(side.field.text)) for side in (difference.old, difference.new))
    old_keys, new_keys = (list(map(_key, side)) for side in (old, new))
    top = shared_items(old_keys, new_keys)
    if top == len(old) or old_keys[top] not in new_keys[top:] or not (marker := _marker(old[top])):
        return frozenset()
    end = top + shared_items(map(_marker, old[top:]), repeat(marker))
    added = new_keys.index(old_keys[top], top) - top
    is_top = top == 0 or _marker(new[top - 1]) != marker
    are_alike = all(_marker(entry) == marker for entry in new[top : top + added])
    is_whole = new_keys[top + added : end + added] == old_keys[top:end]
    return frozenset(new_keys[top : end + added] if is_top and are_alike and is_whole else ())


def _marker(entry: re.Match[str]) -> str:
    is_heading = entry[0].rstrip().endswith(":")
    return "" if is_heading else list_marker(entry[0])


def _key(entry: re.Match[str]) -> str:
    # A fix's notes also hold the keys of pieces. Those have no spaces, so the two cannot be confused.
    return f"entry {squeeze(entry['text'])}"


def _reverse(text: str, noted: frozenset[str]) -> str:
    places = [entry for entry in _ENTRY.finditer(text) if _key(entry) in noted]
    for place, entry in zip(places[::-1], places, strict=True):
        text = text[: place.start("text")] + entry["text"] + text[place.end() :]
    return text


def _oldest_first(traffic: Traffic) -> list[Prompt]:
    return rewrite_fields(traffic.requests, lambda field: _reverse(field.text, traffic.notes))


_OLDEST_FIRST = Fix(_oldest_first, Stage.NORMALISE, Effect.REORDERS)
