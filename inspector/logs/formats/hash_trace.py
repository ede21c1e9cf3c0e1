"""Traces with an id for each block in place of text (Mooncake, Bailian)."""

from bisect import bisect_left
from collections import Counter

from engine.cache.keys import blocks_for
from engine.errors import RequestError, UserError
from inspector.logs import times
from inspector.logs.fields import Fields, unquoted, whole_number
from inspector.logs.request import Hashes, Request

_SIZES = [2**power for power in range(15)]
_BARE = {"timestamp", "input_length", "output_length", "hash_ids"}


def matches(record: Fields) -> bool:
    return "hash_ids" in record


def is_bare(record: object) -> bool:
    """Whether it has Mooncake's four fields alone, so that nothing else need be looked for in it."""
    if type(record) is not dict or record.keys() != _BARE:
        return False
    time, reply = record["timestamp"], record["output_length"]
    are_counts = type(time) is type(reply) is int and 0 <= time < 2**53 and 0 <= reply < 2**53
    return are_counts and type(record["hash_ids"]) is list


def read(record: Fields, output_length: int | None = None) -> list[Request]:
    ids, length = unquoted(record.get("hash_ids")), whole_number(record.get("input_length"))
    kinds = set(map(type, ids)) if isinstance(ids, list) else {type(None)}
    if float in kinds:
        ids = list(map(whole_number, ids))
        kinds = set(map(type, ids))
    if not kinds <= {int, str}:
        raise RequestError("hash_ids must be a list of numbers or strings.")
    if not length:
        raise RequestError("input_length must be a whole number above 0.")
    time = times.seconds(record.get("timestamp"))
    # Mooncake counts milliseconds from its start. Bailian, whose records have a chat_id, counts seconds.
    if time is not None and times.is_relative(time) and "chat_id" not in record:
        time /= 1000
    return [Request(Hashes(tuple(ids), length), time=time, output_length=output_length)]


def fits(num_ids: int, num_tokens: int, block_size: int) -> bool:
    """A trace may or may not give the partial block an id."""
    return abs(num_ids * block_size - num_tokens) < block_size


def block_size_of(shapes: Counter[tuple[int, int]], given: int | None) -> int:
    """The size that explains the most id counts. `shapes` counts the requests by their ids and tokens."""
    sizes = sorted({*_SIZES, given or 1})
    votes = dict.fromkeys(sizes, 0)
    for (ids, tokens), number in shapes.items():
        # Only the sizes between these two can fit.
        first = bisect_left(sizes, tokens / (ids + 1))
        last = bisect_left(sizes, tokens / (ids - 1)) if ids > 1 else None
        for size in sizes[first:last]:
            if fits(ids, tokens, size):
                votes[size] += number
    most = max(votes.values(), default=0)
    if 2 * most <= shapes.total():
        raise UserError("No block size explains the trace's hash_ids and input_length. Pass its --block-size.")
    best = [size for size in sizes if votes[size] == most]
    if given and given in best:
        return given
    if len(best) > 1:
        # Both known traces give the partial block an id.
        best = [s for s in best if all(ids == blocks_for(tokens, s) for ids, tokens in shapes)] or best
    if len(best) > 1:
        raise UserError(f"The trace's blocks could have {best[0]} to {best[-1]} tokens. Pass its --block-size.")
    return best[0]
