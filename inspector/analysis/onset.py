"""When a fault began."""

import math
from collections.abc import Collection, Sequence

from inspector.analysis.finding import Onset
from inspector.logs.request import Request

# Two rates have to explain the losses this much better than one does, as a natural logarithm. That is 150 to 1.
_EVIDENCE = 5


def onset(like: Sequence[Request], lost: Collection[int]) -> Onset:
    """`like` are the requests that the fault could have met, in order of time. Stray losses before it do not count."""
    total, best = sum(request.index in lost for request in like), (0.0, 0)
    seen, first = 0, None
    for at, request in enumerate(like):
        if request.index in lost:
            first = at if first is None else first
            if at and seen / at < (total - seen) / (len(like) - at) / 4:
                best = max(best, (_fit(seen, at) + _fit(total - seen, len(like) - at) - _fit(total, len(like)), at))
            seen += 1
    gain, at = best
    return Onset(like[at], like[at - 1]) if gain > _EVIDENCE else Onset(like[first or 0], None)


def _fit(losses: int, requests: int) -> float:
    """The log-likelihood of so many losses, at their own rate."""
    return sum(count * math.log(count / requests) for count in (losses, requests - losses) if count)
