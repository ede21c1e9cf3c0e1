"""A list gains its new entries at the top, so that the old ones never stay where they were."""

import re
from itertools import takewhile

from inspector.diagnosis.cause import Effect, Fix, Stage, Traffic
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import list_marker, rewrite, squeeze, text_fields
from inspector.logs.request import Prompt

# A line with those that are indented under it. Its number belongs to its place, and stays there.
_ENTRY = re.compile(r"^(?:\d{1,3}[.)] )?(?P<text>\S.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)


def entries(difference: Difference) -> frozenset[str]:
    """The list's entries, as notes for the fix. Empty unless new ones stand above all that it had."""
    old, new = (list(_ENTRY.finditer(side.text_field.text)) for side in (difference.old, difference.new))
    old_keys, new_keys = (list(map(_key, side)) for side in (old, new))
    top = sum(takewhile(bool, map(str.__eq__, old_keys, new_keys)))
    if top == len(old) or old_keys[top] not in new_keys[top:] or not (marker := _marker(old[top])):
        return frozenset()
    end = top + sum(takewhile(bool, (_marker(entry) == marker for entry in old[top:])))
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
    prompts = (request.prompt for request in traffic.requests)
    return [
        rewrite(p, {text_field: _reverse(text_field.text, traffic.notes) for text_field in text_fields(p)})
        for p in prompts
    ]


OLDEST_FIRST = Fix(_oldest_first, Stage.NORMALISE, Effect.REORDERS)
