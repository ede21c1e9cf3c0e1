"""Reads and changes one place in a logged value, however its keys are spelled. The value itself is never changed."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from inspector.logs.fields import canonical, unquoted

T = TypeVar("T")
JsonPath = Sequence[str | int]

_MARKS = ("cache_control", "prompt_cache_breakpoint")
# Marks stand on a block, or in these fields of one.
_WITH_BLOCKS = ("content", "output", "tool_calls")


def key_in(value: dict[str, Any], name: str) -> str:
    """As `value` spells it, if it has it."""
    return name if name in value else next((key for key in value if canonical(key) == canonical(name)), name)


def get(value: Any, path: JsonPath) -> Any:
    for step in path:
        value = unquoted(value)
        if isinstance(step, int):
            value = value[step] if isinstance(value, list) and step < len(value) else None
        else:
            value = value.get(key_in(value, step)) if isinstance(value, dict) else None
    return value


def put(value: T, path: JsonPath, new: Any) -> T:
    """A copy with `new` there, or without that key for None. JSON that was logged in a string stays in one."""
    return cast(T, _put(value, path, new))


def _put(value: Any, path: JsonPath, new: Any) -> Any:
    if not path:
        is_quoted = isinstance(value, str) and isinstance(new, dict)
        return json.dumps(new, ensure_ascii=False) if is_quoted else new
    if new is None and get(value, path) is None:
        return value
    step, held = path[0], unquoted(value) or {}
    changed: Any
    if isinstance(step, int):
        changed = [*held[:step], put(held[step], path[1:], new), *held[step + 1 :]]
    else:
        key = key_in(held, step)
        changed = {**held, key: put(held.get(key), path[1:], new)}
        if changed[key] is None:
            del changed[key]
    return json.dumps(changed, ensure_ascii=False) if isinstance(value, str) else changed


def first_path(value: Any, *paths: JsonPath) -> JsonPath:
    """The first that it has, or else the first of all."""
    return next((path for path in paths if get(value, path) is not None), paths[0])


def unmarked(value: Any) -> Any:
    """Messages, blocks or tools without their breakpoints."""
    if isinstance(value, list):
        return [unmarked(item) for item in value if not (isinstance(item, dict) and get(item, ["cachePoint"]))]
    if not isinstance(value, dict):
        return value
    kept = ((key, item) for key, item in value.items() if canonical(key) not in _MARKS)
    return {key: unmarked(item) if key in _WITH_BLOCKS and isinstance(item, list) else item for key, item in kept}
