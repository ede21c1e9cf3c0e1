"""Hashes of every run of a few values, made at once."""

import numpy as np
from numpy.typing import NDArray

_ODD = np.uint64(0x9E3779B97F4A7C15)


def window_hashes(values: NDArray[np.uint32], length: int) -> NDArray[np.uint64]:
    """One for each start at which `length` values follow. `length` is a power of two."""
    hashes, done = values.astype(np.uint64), 1
    while done < length:
        mixed = hashes[:-done] * _ODD
        hashes = (mixed ^ (mixed >> np.uint64(29))) * _ODD + hashes[done:]
        done *= 2
    return hashes * _ODD
