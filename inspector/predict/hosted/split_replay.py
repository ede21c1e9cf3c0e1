"""Replays a long log's hosted caches on workers, side by side, while this process explains what they did.

No entry is shared between two models or two tenants. So each of those has one worker, which gets only its calls.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import count, cycle, starmap

from more_itertools import chunked
from msgspec.structs import replace

from inspector.diagnosis.memory import Memory
from inspector.logs.request import Missing
from inspector.predict.hosted.cache import CachesInStep, Limit, SizeRatios
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, Finished, Outcome
from inspector.runtime.packing import packed, unpacked
from inspector.runtime.resident import in_step
from inspector.runtime.workers import Workers

# The calls that are dealt out at a time.
_BATCH = 256


def split_hosted(
    requests: Iterable[KeyedRequest], setup: HostedSetup, memory: Memory, workers: Workers
) -> Iterator[Outcome]:
    """The outcomes of `replay`, however many workers there are."""
    parts, ratios, arrivals = range(workers.count), SizeRatios(), count()
    part_of = defaultdict[Hashable, int](partial(next, cycle(parts)))

    def dealt(calls: list[HostedCall]) -> tuple[list[tuple[HostedCall, int]], list[bytes]]:
        placed = [(call, part_of[call.prompt.model, call.prompt.request.salt]) for call in calls]
        sent = defaultdict[int, list[tuple[HostedCall, float]]](list)
        for call, part in placed:
            sent[part].append((_without_chat(call), ratios.take(call)))
        return placed, [packed(sent[part]) for part in parts]

    starts = [partial(_Caches, setup.limits, memory) for _ in parts]
    for placed, results in in_step(workers, starts, map(dealt, chunked(map(setup.prepared, requests), _BATCH))):
        served = [iter(unpacked(result)) for result in results]
        for call, part in placed or ():
            (counts, result), arrival = next(served[part]), next(arrivals)
            yield Admitted(call, counts, arrival, call=result)
            yield Finished(call, arrival)


def _without_chat(call: HostedCall) -> HostedCall:
    """A cache goes by its blocks."""
    request = replace(call.prompt.request, prompt=Missing(), other_fields={})
    return replace(call, prompt=replace(call.prompt, request=request))


class _Caches:
    def __init__(self, limits: Limit, memory: Memory) -> None:
        self._caches = CachesInStep(limits, memory)

    def __call__(self, data: bytes) -> bytes:
        return packed(list(starmap(self._caches.serve, unpacked(data) if data else ())))
