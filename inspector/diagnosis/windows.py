"""Repeated runs of tokens, and cuts that depend only on content. Both come from hashing every window of 8 values.

numpy is imported where it is used, as it takes a tenth of a second that the dashboard's first frame can do without.
"""

import sys
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from inspector.prompts.prefix_index import ID_BYTES, shared_from

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

# Tokens count as repeated in runs this long: one block of the usual size.
LEAST_RUN_TOKENS = 16
_ODD = 0x9E3779B97F4A7C15

# From Thai on, most scripts have no spaces, so each character counts as a word.
_NO_SPACES = 0x0E00
_WINDOW = 8
# Beyond this many searches, hashing is quicker. The first search starts this many tokens in, past a changed value.
_FEW_WINDOWS, _ANCHOR = 100, 40
_LOWEST_BYTE = 0 if sys.byteorder == "little" else ID_BYTES - 1


def word_cuts(sentence: str) -> list[int]:
    """About one word's start in ten, chosen by the characters before it."""
    import numpy as np

    codes = np.frombuffer(sentence.encode("utf-32-le", errors="replace"), np.uint32)
    gap = (codes == ord(" ")) | (codes == ord(","))
    starts = (gap[_WINDOW - 1 : -1] | (codes[_WINDOW - 1 : -1] >= _NO_SPACES)) & ~gap[_WINDOW:]
    chosen = (_hashes(codes)[:-1] >> np.uint64(32)) % np.uint64(10) == 0
    return list(map(int, np.flatnonzero(starts & chosen) + _WINDOW))


def token_fingerprints(ids: Sequence[int]) -> list[str]:
    """Hashes of the first window of ids and of about one in eight of the rest, chosen by their content."""
    import numpy as np

    hashes = _hashes(np.asarray(ids, np.uint32)) if len(ids) >= _WINDOW else np.zeros(0, np.uint64)
    chosen = hashes[(hashes >> np.uint64(32)) % np.uint64(_WINDOW) == 0]
    return [f"{value:016x}" for value in (*hashes[:1].tolist(), *chosen.tolist())]


def repeated_runs(tokens: "array[int]", other: "array[int]") -> list[tuple[int, int]]:
    """The start and end of each long run of `tokens` that stands in `other` too."""
    if min(len(tokens), len(other)) < LEAST_RUN_TOKENS:
        return []
    found = _searched_runs(tokens.tobytes(), other.tobytes())
    return _hashed_runs(tokens, other) if found is None else found


def _hashed_runs(tokens: "array[int]", other: "array[int]") -> list[tuple[int, int]]:
    import numpy as np

    # Plus one, as windows with zeros in them can hash alike.
    hashes, other_hashes = (_hashes(np.frombuffer(ids, np.uint32) + np.uint32(1)) for ids in (tokens, other))
    other_hashes.sort()

    def in_other(some: "NDArray[np.uint64]") -> "NDArray[np.bool_]":
        return np.equal(other_hashes.take(other_hashes.searchsorted(some), mode="clip"), some)

    # Any long run holds one of these windows, and most pairs of requests have none.
    if not in_other(hashes[::_WINDOW]).any():
        return []
    found = in_other(hashes)
    edges = np.flatnonzero(np.diff(found, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2] + _WINDOW - 1
    long = ends - starts >= LEAST_RUN_TOKENS
    starts, ends = starts[long], ends[long]
    # Two runs can share their last and first tokens.
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _searched_runs(tokens: bytes, other: bytes) -> list[tuple[int, int]] | None:
    """Most often there is one run near the start or none, and little else. A few plain searches show that.

    None where they do not.
    """
    at = min(_ANCHOR * ID_BYTES, len(tokens) - _WINDOW * ID_BYTES)
    start = end = 0
    if (found := other.find(tokens[at : at + _WINDOW * ID_BYTES])) >= 0 and not found % ID_BYTES:
        start = at // ID_BYTES - shared_from(tokens[:at][::-1], other[max(found - at, 0) : found][::-1], 0)
        end = at // ID_BYTES + shared_from(other[found:], tokens, at)
    if end - start < LEAST_RUN_TOKENS:
        start = end = 0
    # Each id's lowest byte is enough to show that a window is not there. As a string, it is quickest to search.
    text, other_text = (ids[_LOWEST_BYTE::ID_BYTES].decode("latin-1") for ids in (tokens, other))
    # The windows that would lengthen the run, and enough of the others that any further run holds one.
    edges = (start - 1, end + 1 - _WINDOW) if end else ()
    places, last = [*edges, *range(0, start, _WINDOW), *range(end, len(text), _WINDOW)], len(text) - _WINDOW
    if len(places) > _FEW_WINDOWS or [at for at in places if 0 <= at <= last and text[at : at + _WINDOW] in other_text]:
        return None
    return [(start, end)] if end else []


def repeated_tokens(tokens: "array[int]", other: "array[int]") -> int:
    return sum(end - start for start, end in repeated_runs(tokens, other))


def _hashes(values: "NDArray[numpy.uint32]") -> "NDArray[numpy.uint64]":
    """One for each start of a whole window, whose length is a power of two."""
    import numpy as np

    hashes, done, odd = values.astype(np.uint64), 1, np.uint64(_ODD)
    while done < _WINDOW:
        mixed = hashes[:-done] * odd
        hashes = (mixed ^ (mixed >> np.uint64(29))) * odd + hashes[done:]
        done *= 2
    return hashes * odd
