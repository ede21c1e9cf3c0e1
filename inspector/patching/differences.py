"""How two request bodies differ, as a few lines that a person can apply."""

import json
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

from msgspec import Struct

from inspector.diagnosis.excerpt import excerpts, shared_start
from inspector.logs.fields import at_path, canonical
from inspector.logs.formats.content import STAND_IN
from inspector.patching.paths import unmarked
from inspector.runtime.wording import count, visible

_LONGEST = 100
# An image that a fix takes from another request is known here only by its name, and is no text block.
_MEDIA_BLOCK = re.compile(r'\{(?:"type": "\w+", )?"text": "(<[a-z]+ [0-9a-f]{16}>)"\}')
# A path goes only through the APIs' own fields. The keys in a schema or in a call's arguments are prompt text.
_LISTS = frozenset(
    {"messages", "input", "contents", "system", "content", "parts", "output", "tool_calls"}
    | {"tools", "functions", "function_declarations"}
)
_OBJECTS = frozenset(
    {"function", "tool_config", "tool_spec", "tool_result", "system_instruction"}
    | {"additional_model_request_fields", "inference_config", "config"}
)


class FieldEdit(Struct, frozen=True):
    # From the request's body, as in `messages[4].content[1].cache_control`. It holds no prompt text.
    path: str
    # One line each, ready to show, with « and » around the part that differs. None where the field is absent.
    old: str | None
    new: str | None


def differences(old: dict[str, Any], new: dict[str, Any], path: str = "") -> Iterator[FieldEdit]:
    for key in {**old, **new}:
        was, now, here = old.get(key), new.get(key), f"{path}.{key}" if path else key
        if isinstance(was, str) and isinstance(now, list) and at_path(now, "[0].text") is not None:
            # A string has to become a block before it can take a mark.
            was = [{**unmarked(now[0]), "text": was}]
        if _json(was) == _json(now):
            continue
        if canonical(key) in _LISTS and isinstance(was, list) and isinstance(now, list):
            yield from _of_lists(was, now, here)
        elif canonical(key) in _OBJECTS and isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, here)
        else:
            yield _edit(here, was, now)


def _of_lists(old: list[Any], new: list[Any], path: str) -> Iterator[FieldEdit]:
    was, now = ([_name(item) or _json(unmarked(item)) for item in items] for items in (old, new))
    names = [list(map(_name, unmarked(items))) for items in (old, new)]
    if names[0] != names[1] and all(names[0] + names[1]):
        yield _edit(path, *map(", ".join, names))
        for at, name in enumerate(now):
            if name in was:
                yield from _of_items(unmarked(old[was.index(name)]), unmarked(new[at]), f"{path}[{at}]")
        return
    if was != now and sorted(was) == sorted(now):
        yield _edit(path, *(" ".join(f"[{was.index(item)}]" for item in order) for order in (was, now)))
        return
    for _, start, end, new_start, new_end in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        olds, news = range(start, end), range(new_start, new_end)
        # Those that were edited stand either before or after those that came or went.
        ways = list(zip(olds, news, strict=False)), list(zip(olds[::-1], news[::-1], strict=False))[::-1]
        pairs = max(ways, key=lambda way: sum(shared_start(was[a], now[b]) for a, b in way))
        for a, b in pairs:
            yield from _of_items(old[a], new[b], f"{path}[{b}]")
        if gone := sorted(set(olds) - {a for a, _ in pairs}):
            yield FieldEdit(_range(path, gone), _items(old, gone), None)
        if added := sorted(set(news) - {b for _, b in pairs}):
            yield FieldEdit(_range(path, added), None, _items(new, added))


def _of_items(old: Any, new: Any, path: str) -> Iterator[FieldEdit]:
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        yield from differences(old, new, path)
    elif old != new:
        yield _edit(path, old, new)


def _name(item: Any) -> str:
    """Of a tool. Empty for any other item."""
    is_tool = isinstance(item, dict) and item.keys().isdisjoint(("role", "id", "call_id"))
    names = (at_path(item, path) for path in ("name", "function.name", "tool_spec.name") if is_tool)
    return str(next(filter(None, names), ""))


def _range(path: str, places: list[int]) -> str:
    return f"{path}[{places[0]}]" if len(places) == 1 else f"{path}[{places[0]}:{places[-1] + 1}]"


def _items(items: list[Any], places: list[int]) -> str:
    first = _json(items[places[0]])
    return _short(first if len(places) == 1 else f"{count(len(places), 'item')}, from {first}")


def _edit(path: str, old: Any, new: Any) -> FieldEdit:
    was, now = (STAND_IN.sub(r"\1", value) if isinstance(value, str) else _json(value) for value in (old, new))
    if old is None or new is None or (max(len(was), len(now)) <= _LONGEST and was.split() != now.split()):
        return FieldEdit(path, None if old is None else _short(was), None if new is None else _short(now))
    return FieldEdit(path, *map(str, excerpts(was, now, spacing=was.split() == now.split())))


def _short(text: str) -> str:
    return visible(text if len(text) <= _LONGEST else text[:_LONGEST] + "…")


def _json(value: Any) -> str:
    return _MEDIA_BLOCK.sub(r"\1", STAND_IN.sub(r"\1", json.dumps(value, ensure_ascii=False)))
