"""Turns lists into bytes and back. Only bytes that this program made are ever unpacked.

pickle takes a microsecond for each struct, and a request is five of them with seventy fields, most of them unset. So a
list of structs is stored a field at a time, and a field that is the same in all of them only once.
"""

import pickle
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple


class _Same(Struct, frozen=True):
    value: Any


class _Fields(Struct, frozen=True):
    kind: type
    columns: "list[_Column]"


class _Dicts(Struct, frozen=True):
    """pickle is slow on a subclass of dict too."""

    kind: type
    dicts: list[dict[Any, Any]]


_Column = _Same | _Fields | _Dicts | Sequence[Any]


def packed(*lists: Sequence[Any]) -> bytes:
    return pickle.dumps([(_column(items) if items else (), len(items)) for items in lists], pickle.HIGHEST_PROTOCOL)


def unpacked_all(data: bytes) -> list[list[Any]]:
    return [list(_values(column, count)) for column, count in pickle.loads(data)]


def unpacked(data: bytes) -> list[Any]:
    """The first of its lists."""
    return unpacked_all(data)[0]


def _column(values: Sequence[Any]) -> _Column:
    first = values[0]
    # Equal is not enough, as 1 equals True. But None and an empty dict equal only their like, and counting is quicker.
    if first is None or first == {}:
        is_same = values.count(first) == len(values)
    else:
        is_same = all(map(is_, values, repeat(first)))
    if is_same:
        return _Same(first)
    if isinstance(first, Struct) and first.__struct_fields__ and set(map(type, values)) == {type(first)}:
        return _Fields(type(first), list(map(_column, zip(*map(astuple, values), strict=True))))
    if isinstance(first, dict) and type(first) is not dict and set(map(type, values)) == {type(first)}:
        return _Dicts(type(first), list(map(dict, values)))
    return values


def _values(column: _Column, count: int) -> Iterable[Any]:
    if isinstance(column, _Fields):
        return map(column.kind, *(_values(field, count) for field in column.columns))
    if isinstance(column, _Dicts):
        return map(column.kind, column.dicts)
    return repeat(column.value, count) if isinstance(column, _Same) else column
