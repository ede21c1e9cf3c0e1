"""Finds the `--field` that reads a log of unknown JSON. A path is offered only after it has been tried."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from inspector.logs.fields import canonical, unquoted
from inspector.logs.formats.table import PROMPT_KEYS
from inspector.logs.records import ReadOptions, read_plain
from inspector.logs.request import Missing

_DEPTH = 5
_REQUEST_KEYS = frozenset({*PROMPT_KEYS, "contents", "hash_ids", "conversations", "request"})
_PROMPT_KEY = re.compile("prompt|question|query|message|instruction|content|text|input|utterance")
# Any other key would need quotes in a shell, or is prompt text itself.
_PLAIN_KEY = re.compile(r"[\w@.-]{1,60}")


def working_path(records: Sequence[Any], options: ReadOptions) -> str | None:
    """A path that gives a prompt in all of `records`. A whole request is preferred to a string."""
    candidates = sorted(_candidates(records[0], _DEPTH), key=lambda found: found[0]) if records else []
    for _, path in candidates[:20]:
        if all(_has_prompts(record, replace(options, field=path, tenant_field=None)) for record in records):
            return path
    return None


def _has_prompts(record: Any, options: ReadOptions) -> bool:
    results = list(read_plain(record, options))
    return bool(results) and all(isinstance(r, tuple) and not isinstance(r[1].prompt, Missing) for r in results)


def _candidates(record: Any, depth: int) -> Iterator[tuple[float, str]]:
    for key, held in record.items() if isinstance(record, dict) and depth else ():
        if not _PLAIN_KEY.fullmatch(key):
            continue
        value = unquoted(held)
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict):
            names = set(map(canonical, inner))
            if names & _REQUEST_KEYS or ("role" in names and inner is not value):
                yield 0, key
            # A path into a list would read its first item alone, and lose the rest.
            if inner is value or len(value) == 1:
                step = key if inner is value else f"{key}.0"
                yield from ((rank, f"{step}.{path}") for rank, path in _candidates(inner, depth - 1))
        elif isinstance(inner, str) and " " in inner and _PROMPT_KEY.search(canonical(key)):
            yield 1 + 1 / len(inner), key
