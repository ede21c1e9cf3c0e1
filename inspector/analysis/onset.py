"""When a fault began."""

import math
from collections.abc import Sequence
from itertools import compress

# Two rates have to explain the losses this much better than one does, as a natural logarithm. That is 150 to 1.
_EVIDENCE = 5


def onset(lost: Sequence[int]) -> tuple[int, bool]:
    """Where in `lost` it begins, and whether a time without it came before. Stray losses then do not count.

    `lost` has 1 or 0 for each request that the fault could have met, in order of time.
    """
    total, length, best = sum(lost), len(lost), (0.0, 0)
    for seen, at in enumerate(compress(range(length), lost)):
        if at and seen / at < (total - seen) / (length - at) / 4:
            best = max(best, (_fit(seen, at) + _fit(total - seen, length - at) - _fit(total, length), at))
    gain, at = best
    return (at, True) if gain > _EVIDENCE else (lost.index(1), False)


def _fit(losses: int, requests: int) -> float:
    """The log-likelihood of so many losses, at their own rate."""
    return sum(count * math.log(count / requests) for count in (losses, requests - losses) if count)
