"""Looks for a server's counts in a record. If none were read from it, its format only looks like one that we know."""

import re
from collections.abc import Iterator

from inspector.logs.fields import canonical

# What is under these keys is the prompt, which may quote anything.
_OF_THE_PROMPT = frozenset(
    {"prompt", "input", "system", "instructions", "content", "contents", "parts", "text", "output"}
    | {"tools", "tool_config", "tool_calls", "function_call", "functions", "arguments"}
)
# A count of cached tokens anywhere, or of a prompt's tokens within a conversation.
_COUNT = re.compile(
    r"cache[\w.]*(read|hit|tokens)\w*$|^(messages|conversations|traj)\..*(usage|tokens)\.(prompt|input)"
)
_IN_A_RAW_REPLY = re.compile(r'"(cache_read_input_tokens|cached_tokens)": ?\d')
_DEPTH = 8


def unread_usage(record: object) -> str | None:
    """The path of the first such count."""
    return next(_paths(record, "", _DEPTH), None)


def _paths(value: object, path: str, depth: int) -> Iterator[str]:
    if (type(value) is int and _COUNT.search(path)) or (isinstance(value, str) and _IN_A_RAW_REPLY.search(value)):
        yield path
    elif isinstance(value, list) and depth:
        for item in value:
            yield from _paths(item, path, depth - 1) if isinstance(item, dict) else ()
    elif isinstance(value, dict) and depth:
        for key, held in value.items():
            name = canonical(str(key))
            if name not in _OF_THE_PROMPT or type(held) is int:
                yield from _paths(held, f"{path}.{name}".removeprefix("."), depth - 1)
