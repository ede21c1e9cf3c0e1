"""JSON inside a prompt's text: where it stands, and which of its members vary. Detectors and fixes both use it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_OPENING = re.compile(r'\{\s*"|\[\s*[{"]')
_DECODER = json.JSONDecoder()
# A failed parse can read far, so only this many are tried in one text.
_MOST_FAILURES = 20
# Stands for a value of which nothing is left, since None is a JSON value.
NOTHING: Any = object()


class JsonSpan(NamedTuple):
    start: int
    end: int
    value: Any


def json_spans(text: str) -> Iterator[JsonSpan]:
    """The outermost objects and lists in a text."""
    # Quicker than the search, and most texts have neither.
    if "{" not in text and "[" not in text:
        return
    at = failures = 0
    while failures < _MOST_FAILURES and (opening := _OPENING.search(text, at)):
        try:
            value, at = _DECODER.raw_decode(text, opening.start())
            # A value too deep to write again is passed over like one that does not parse.
            canonical(value)
            yield JsonSpan(opening.start(), at, value)
        except (ValueError, RecursionError):
            at, failures = opening.start() + 1, failures + 1


def json_at(text: str, at: int) -> JsonSpan | None:
    return next((span for span in json_spans(text) if span.start <= at < span.end), None)


def canonical(value: Any) -> str:
    """Equal for two values that differ only in order."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{json.dumps(key)}:{canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(sorted(map(canonical, value))) + "]"
    return json.dumps(value)


def common_part(values: Sequence[Any]) -> Any:
    """The members that all of these have, with one value."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if all(isinstance(value, dict) for value in values):
        shared = {key: common_part([v[key] for v in values]) for key in first if all(key in v for v in values)}
        return {key: item for key, item in shared.items() if item is not NOTHING}
    if all(_are_records(value) and len(value) == len(first) for value in values):
        return [common_part(records) for records in zip(*values, strict=True)]
    return NOTHING


def beyond(value: Any, common: Any) -> Any:
    """The members of `value` that are not in `common`, which is a result of `common_part`."""
    if value == common:
        return NOTHING
    if isinstance(common, dict):
        rest = {key: beyond(item, common.get(key, NOTHING)) for key, item in value.items()}
        return {key: item for key, item in rest.items() if item is not NOTHING}
    if isinstance(common, list):
        # Each record keeps its place, which is what tells whose members these are.
        return [{} if (rest := beyond(*pair)) is NOTHING else rest for pair in zip(value, common, strict=True)]
    return value


def dumps(value: Any, like: str = "") -> str:
    """Laid out like another JSON text."""
    indent = re.search(r"\n([ \t]*)", like)
    tight = bool(like) and '": ' not in like
    return json.dumps(
        value, ensure_ascii=False, indent=indent[1] if indent else None, separators=(",", ":") if tight else None
    )


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
