"""Traces with an id for each block in place of text (Mooncake, Bailian)."""

from collections import Counter

from engine.cache.keys import blocks_for
from engine.errors import RequestError, UserError
from inspector.logs import times
from inspector.logs.fields import Fields, unquoted, whole_number
from inspector.logs.request import Hashes, Request

_SIZES = [2**power for power in range(15)]


def matches(record: Fields) -> bool:
    return "hash_ids" in record


def read(record: Fields) -> list[Request]:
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
    return [Request(Hashes(tuple(ids), length), time=time)]


def fits(num_ids: int, num_tokens: int, block_size: int) -> bool:
    """A trace may or may not give the partial block an id."""
    return abs(num_ids * block_size - num_tokens) < block_size


def block_size_of(shapes: Counter[tuple[int, int]], given: int | None) -> int:
    """The size that explains the most id counts. `shapes` has how many requests have so many ids and tokens."""
    sizes = sorted({*_SIZES, given or 1})
    votes = {size: sum(times for (ids, tokens), times in shapes.items() if fits(ids, tokens, size)) for size in sizes}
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
