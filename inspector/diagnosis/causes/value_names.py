"""Puts a name to a value that was seen to vary. These patterns never decide that something varies."""

import re
from collections.abc import Sequence

from inspector.diagnosis.excerpt import Excerpt, shared_ends

# In the order they are tried.
_NAMES = (
    (re.compile(r"\d ?\w{0,7} ago\b"), "age"),
    (re.compile(r"\d:\d\d|\b1[5-9]\d{8}"), "clock"),
    # A UUID may have four digits before a dash too, and then has more than a month's two.
    (re.compile(r"\d{4}[-/年]\d\d?(?![0-9a-fA-F])|\b\d\d?[./]\d\d?[./]\d{2,4}\b"), "date"),
    (re.compile(r"\w://"), "link"),
    (re.compile(r"(?:^|[\s=:~])[/\\][\w.-]+[/\\]"), "path"),
    (re.compile(r"\b(?=[0-9a-f-]*\d)[0-9a-f-]{5,}\b", re.IGNORECASE), "id"),
    (re.compile(r"^\W*\d[\d.,]*\W*$"), "number"),
)
# A difference of up to this many characters is a value, whatever it looks like.
_SHORT_VALUE = 32
# Longer than this, varying text is content and not a value, such as retrieved passages.
LONG_TEXT = 400


def name_of(values: Sequence[str]) -> str:
    """For the versions of one value. "value" if no pattern fits them all."""
    given = [value for value in values if value]
    named = next((name for pattern, name in _NAMES if given and all(map(pattern.search, given))), None)
    only_digits_differ = len(given) > 1 and len({re.sub(r"\d+", "0", value) for value in given}) == 1
    return named or ("number" if only_digits_differ else "value")


def value_name_of(evidence: tuple[Excerpt, ...]) -> str:
    # What makes a number an age is the word after it.
    ages = [excerpt.changed + excerpt.after[:12] for excerpt in evidence]
    return "age" if name_of(ages) == "age" else name_of([excerpt.changed for excerpt in evidence])


def value_advice(name: str, end: str = "the last message", *, is_in_system: bool = False) -> str:
    if name == "age":
        return "Give fixed times, which stay true, in place of ages."
    source = " from the system prompt" if is_in_system else ""
    later = ", and keep it there in later turns" if end == "the last message" else ""
    return f"Move the varying text{source} to the end of {end}{later}. Or leave it out, if the model can do without."


def title_of(name: str, place: str = "before stable text") -> str:
    what = 'An age, such as "3 min ago",' if name == "age" else f"{'An' if name[0] in 'aeiou' else 'A'} {name}"
    return f"{what} changes {place}"


def looks_like_value(old: str, new: str) -> bool:
    start, tail = shared_ends(old, new)
    core = max(old[start : len(old) - tail], new[start : len(new) - tail], key=len)
    words = core.split()
    if max(len(old), len(new)) > LONG_TEXT or new.rstrip().endswith(("?", "？")):
        return False
    return len(core) <= _SHORT_VALUE or sum(any(map(str.isdigit, word)) for word in words) >= 0.3 * len(words)
