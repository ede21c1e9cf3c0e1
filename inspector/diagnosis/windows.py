"""What is found by hashing every run of a few values at once."""

from array import array
from typing import TYPE_CHECKING

from inspector.lazy import np

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

_ODD = 0x9E3779B97F4A7C15

# From Thai on, most scripts have no spaces, so each character counts as a word.
_NO_SPACES = 0x0E00
_WINDOW = 8


def word_cuts(sentence: str) -> list[int]:
    """About one word's start in ten, chosen by the characters before it."""
    codes = np.frombuffer(sentence.encode("utf-32-le", errors="replace"), np.uint32)
    gap = (codes == ord(" ")) | (codes == ord(","))
    starts = (gap[_WINDOW - 1 : -1] | (codes[_WINDOW - 1 : -1] >= _NO_SPACES)) & ~gap[_WINDOW:]
    chosen = (_hashes(codes)[:-1] >> np.uint64(32)) % np.uint64(10) == 0
    return list(map(int, np.flatnonzero(starts & chosen) + _WINDOW))


def repeated_tokens(own: "array[int]", other: "array[int]", least_run: int) -> int:
    """How many of `own` stand in `other` too, in runs of at least that many."""
    if min(len(own), len(other)) < least_run:
        return 0
    ours, theirs = (_hashes(np.frombuffer(ids, np.uint32)) for ids in (own, other))
    theirs.sort()
    found = theirs.take(theirs.searchsorted(ours), mode="clip") == ours
    edges = np.flatnonzero(np.diff(found, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2] + _WINDOW - 1
    long = ends - starts >= least_run
    starts, ends = starts[long], ends[long]
    # Two runs can share their last and first tokens.
    return int((ends - starts).sum() - np.maximum(ends[:-1] - starts[1:], 0).sum())


def _hashes(values: "NDArray[numpy.uint32]") -> "NDArray[numpy.uint64]":
    """One for each start of a whole window, whose length is a power of two."""
    hashes, done, odd = values.astype(np.uint64), 1, np.uint64(_ODD)
    while done < _WINDOW:
        mixed = hashes[:-done] * odd
        hashes = (mixed ^ (mixed >> np.uint64(29))) * odd + hashes[done:]
        done *= 2
    return hashes * odd
