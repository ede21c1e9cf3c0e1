"""Tells a file that only looks like a format that we know."""

import re
from collections.abc import Iterator
from itertools import chain

from engine.errors import UserError
from inspector.logs.fields import canonical
from inspector.logs.profile import LogProfile

# What is under these keys is the prompt, which may quote anything.
_OF_THE_PROMPT = frozenset(
    {"prompt", "input", "system", "instructions", "content", "contents", "parts", "text", "output"}
    | {"tools", "tool_config", "tool_calls", "function_call", "functions", "arguments"}
)
_HITS = re.compile(r"cached(?!_at)\w*$|cache[\w.]*(read|hit)\w*$")
_SIZE_OF_A_TURN = re.compile(r"^(messages|conversations|traj)\..*(usage|tokens)\.(prompt|input)")
_IN_A_RAW_REPLY = re.compile(r'"(cache_read_input_tokens|cached_tokens)": ?\d')
_DEPTH = 8


def check_is_known(file: str, read: list[LogProfile], num_unknown: int, unread: str | None) -> None:
    """A file that only partly fits a format is in another, and its figures would be wrong."""
    num_read = sum(profile.counts.total() for profile in read)
    way_out = "If its prompts are whole, name their --format or --field."
    if 0 < num_read < num_unknown:
        share = f"{num_unknown:,} of its {num_unknown + num_read:,} records"
        raise UserError(f"{file} is in no format that we know: {share} have no prompt. {way_out}")
    has_hits = any(request.reported_cached_tokens is not None for request in chain(*read))
    has_sizes = any(request.reported_prompt_tokens for request in chain(*read))
    if unread and not has_hits and (_is_of_hits(unread) or not has_sizes):
        raise UserError(f"{file} is in no format that we know: its usage at {unread[:80]} was not read. {way_out}")


def unread_usage(record: object) -> str | None:
    """The path of its first count of cached tokens, or of a prompt's tokens within a conversation."""
    return next(_paths(record, "", _DEPTH), None)


def _is_of_hits(path: str) -> bool:
    return _HITS.search(path) is not None


def _paths(value: object, path: str, depth: int) -> Iterator[str]:
    if (type(value) is int and (_is_of_hits(path) or _SIZE_OF_A_TURN.search(path))) or (
        isinstance(value, str) and _IN_A_RAW_REPLY.search(value)
    ):
        yield path
    elif isinstance(value, list) and depth:
        for item in value:
            yield from _paths(item, path, depth - 1) if isinstance(item, dict) else ()
    elif isinstance(value, dict) and depth:
        for key, held in value.items():
            name = canonical(str(key))
            if name not in _OF_THE_PROMPT or type(held) is int:
                yield from _paths(held, f"{path}.{name}".removeprefix("."), depth - 1)
