"""Reading a record's fields, however their keys are spelled."""

import ast
import json
import re
import warnings
from array import array
from functools import lru_cache
from itertools import accumulate
from typing import Any

from engine.cache.keys import MAX_TOKEN_ID
from engine.errors import RequestError
from inspector.logs.files.json_records import parse
from inspector.logs.request import Tokens

Fields = dict[str, Any]

_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\s-]+")
# An object with only these keys and types of value needs no change, which is true of most objects in a log.
_USUAL_KEYS = frozenset(
    {"role", "content", "tool_calls", "tool_call_id", "id", "type", "function", "name", "arguments", "text"}
    | {"description", "parameters", "messages", "model", "tools", "max_tokens"}
    | {"timestamp", "hash_ids", "input_length", "output_length"}
)
_NEVER_NULL = frozenset({str, list, dict, int, bool})


@lru_cache(maxsize=4096)
def canonical(key: str) -> str:
    """`cacheSalt`, `Cache Salt` and `CACHE_SALT` are all `cache_salt`."""
    return _WORD_BREAK.sub("_", key.strip().lstrip("\ufeff")).lower()


def fields(value: object, what: str) -> Fields:
    """One level with canonical keys, and without nulls. Never for schemas or arguments: those are prompt text."""
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be an object.")
    if _USUAL_KEYS.issuperset(value) and _NEVER_NULL.issuperset(map(type, value.values())):
        return value.copy()
    folded: Fields = {}
    for key, item in value.items():
        # A data frame writes NaN for a null.
        if item is None or item != item:
            continue
        if folded.setdefault(name := canonical(key), item) is not item and folded[name] != item:
            raise RequestError(f"{what} has '{name}' twice, spelled differently and with different values.")
    return folded


def listed(value: object, what: str) -> list[Any]:
    if not isinstance(items := unquoted(value), list):
        raise RequestError(f"{what} must be a list.")
    return items


def objects(value: object, what: str) -> list[Fields]:
    return [fields(item, f"{what}[{at}]") for at, item in enumerate(listed(value, what))]


def rows(record: Fields) -> list[Fields]:
    """The rows in a page of an API, or else the record itself."""
    return objects(record["data"], "data") if isinstance(record.get("data"), list) else [record]


def mapping(value: object) -> Fields:
    """For a part that a log may lack, or keep in a string. Anything but an object counts as empty."""
    value = unquoted(value)
    return fields(value, "An object") if isinstance(value, dict) else {}


def first(record: Fields, *keys: str) -> Any:
    for key in keys:
        if key in record:
            return record[key]
    return None


def unquoted(value: Any) -> Any:
    """Loggers often keep JSON in a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return parse(value)
        except ValueError:
            pass
    return value


def literal(source: str) -> Any:
    """A value that was logged with `repr`, as by pandas, vLLM and SGLang. No code is run. Raises ValueError."""
    try:
        # Python would warn of an unknown escape as if the log were our source.
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source)
    except (SyntaxError, TypeError, OverflowError, MemoryError, RecursionError) as error:
        raise ValueError("It is no Python literal.") from error


def literal_as_json(source: str) -> Any:
    """With only JSON's types, and within its limit of depth. Raises ValueError."""
    try:
        return parse(json.dumps(literal(source)))
    except TypeError as error:
        raise ValueError("It holds a type that JSON lacks.") from error


def at_path(value: Any, path: str) -> Any:
    """The value at `a.b[0].c`, or None. A key that itself holds dots is found too."""
    if path.isidentifier() and isinstance(value, dict) and path in value:
        return value[path]
    steps = _steps(path)
    while steps and value is not None:
        value, taken = unquoted(value), 1
        if isinstance(value, dict):
            keys, names = dict(zip(map(canonical, value), value, strict=True)), _joined(steps)
            taken = len(steps)
            while taken > 1 and names[taken - 1][1] not in keys:
                taken -= 1
            key, name = names[taken - 1]
            value = value[key] if key in value else value.get(keys.get(name))
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", steps[0]):
            value = value[int(steps[0])] if -len(value) <= int(steps[0]) < len(value) else None
        else:
            return None
        steps = steps[taken:]
    return value


@lru_cache(maxsize=4096)
def _steps(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]]+", path.removeprefix("$")))


@lru_cache(maxsize=4096)
def _joined(steps: tuple[str, ...]) -> list[tuple[str, str]]:
    """The key that has the first step, the first two, and so on. Each comes with its canonical form."""
    return [(key, canonical(key)) for key in accumulate(steps, "{}.{}".format)]


def label(value: object, what: str) -> str | None:
    """A name such as a salt or a model. Numbers serve too."""
    if isinstance(value, dict | list):
        raise RequestError(f"{what} must be a string.")
    return None if value is None else str(value).encode(errors="backslashreplace").decode() or None


def whole_number(value: object) -> int | None:
    """A count, also as a CSV or a data frame writes it."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,15}(\.0)?\s*", value):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**53 else None


def tokens(value: object, what: str) -> Tokens:
    value = unquoted(value)
    if not isinstance(value, list):
        raise RequestError(f"{what} must be a list of token ids.")
    if set(map(type, value)) <= {int} and min(value, default=0) >= 0 and max(value, default=0) <= MAX_TOKEN_ID:
        return Tokens(array("I", value))
    ids = []
    for item in value:
        if (number := whole_number(item)) is None or number > MAX_TOKEN_ID:
            raise RequestError(
                f"{what} holds {str(item)[:20]!r}; token ids are whole numbers from 0 to {MAX_TOKEN_ID}."
            )
        ids.append(number)
    return Tokens(array("I", ids))
