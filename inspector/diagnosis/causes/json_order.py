"""The same JSON in a message, with its keys or items in another order."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import rewrite, slots
from inspector.diagnosis.excerpt import excerpts, shared_start
from inspector.logs.request import Prompt, Request

_OPENING = re.compile(r'\{\s*"|\[\s*[{"]')
_DECODER = json.JSONDecoder()
# A failed parse can read far, so only so many are tried in one text.
_MOST_FAILURES = 20


def canonical(value: Any) -> str:
    """Equal for two values that differ only in order."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{json.dumps(key)}:{canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(sorted(map(canonical, value))) + "]"
    return json.dumps(value)


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old.slot, difference.new.slot
    at = shared_start(old.text, new.text)
    found = [next((form for start, end, form in _values(s.text) if start <= at < end), None) for s in (old, new)]
    if found[0] is None or found[0] != found[1]:
        return None
    evidence = excerpts(old.text, new.text)
    if new.role == "assistant":
        # Sorting what the model wrote is the fault, not the fix.
        advice = "Send the model's JSON back in the order it wrote it, and do not sort it."
        return Cause("unstable_order", new.where, "The model's JSON comes back reordered", advice, evidence)
    title, advice = "The same JSON, in another order", "Serialise this JSON in one fixed order, with sorted keys."
    return Cause("unstable_order", new.where, title, advice, evidence, fix, frozenset({found[0]}))


def fix(requests: Sequence[Request], values: frozenset[str]) -> list[Prompt]:
    """Each of these values is written as it first was."""
    first: dict[str, str] = {}

    def fixed(text: str) -> str:
        parts, done = [], 0
        for start, end, form in _values(text):
            if form in values:
                parts += [text[done:start], first.setdefault(form, text[start:end])]
                done = end
        return "".join([*parts, text[done:]])

    return [
        rewrite(r.prompt, {slot: fixed(slot.text) for slot in slots(r.prompt) if slot.role != "assistant"})
        for r in requests
    ]


def _values(text: str) -> Iterator[tuple[int, int, str]]:
    """The outermost JSON values in a text: start, end and canonical form."""
    at = failures = 0
    while failures < _MOST_FAILURES and (opening := _OPENING.search(text, at)):
        try:
            value, at = _DECODER.raw_decode(text, opening.start())
            yield opening.start(), at, canonical(value)
        except (ValueError, RecursionError):
            at, failures = opening.start() + 1, failures + 1
