"""Replays a long log's replicas on workers, side by side, while this process explains what they did.

A replica's hits depend only on its own requests, as no router looks into a cache. So each worker is sent all requests
without their text, routes them, and replays those of its own replicas.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count
from operator import itemgetter

from more_itertools import chunked
from msgspec.structs import replace

from inspector.predict.blocks.clock import Turn
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.predictor import BlockPredictor
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged, Finished, Outcome
from inspector.predict.replay import send
from inspector.runtime.packing import packed, unpacked, unpacked_all
from inspector.runtime.resident import in_step
from inspector.runtime.workers import Workers

# The requests in one call to a worker.
_BATCH = 256
# When an outcome came: at or between which arrivals, at which turn of the clock, on which replica, and its number.
_Rank = tuple[int, Turn, int, int]


def split_replay(requests: Iterable[KeyedRequest], deployment: Deployment, workers: Workers) -> Iterator[Outcome]:
    """The outcomes of `replay`, in its order, however many workers there are."""
    # LMCache's tier is the one thing that replicas share.
    is_shared = deployment.offload is not None and deployment.offload.backend == "lmcache"
    parts = 1 if is_shared else min(deployment.replicas, workers.count)
    # By place of arrival, the requests that have not ended, with their text.
    running, arrivals = dict[int, KeyedRequest](), count()

    def sent(batch: list[KeyedRequest]) -> tuple[int, list[bytes]]:
        running.update((next(arrivals), keyed) for keyed in batch)
        return len(batch), [packed(list(map(KeyedRequest.without_text, batch)))] * parts

    starts = [partial(_Replicas, deployment, part, parts) for part in range(parts)]
    for _, results in in_step(workers, starts, map(sent, chunked(requests, _BATCH))):
        yield from _merged(results, running, deployment)


def _merged(results: list[bytes], running: dict[int, KeyedRequest], deployment: Deployment) -> Iterator[Outcome]:
    ranked: list[tuple[_Rank, Outcome]] = []
    for result in results:
        ranks, *by_type = unpacked_all(result)
        ranked += zip(ranks, chain(*by_type), strict=True)
    for _, outcome in sorted(ranked, key=itemgetter(0)):
        if isinstance(outcome, Admitted):
            keyed = running[outcome.arrival]
            yield replace(outcome, keyed=keyed, keys=keyed.keys(deployment.cache.block_size))
        elif isinstance(outcome, Finished):
            yield replace(outcome, keyed=running.pop(outcome.arrival))
        else:
            yield outcome


class _Replicas:
    """Those whose number leaves the remainder `part`."""

    def __init__(self, deployment: Deployment, part: int, parts: int) -> None:
        own = range(part, sys.maxsize, parts)
        self._predictor = BlockPredictor(deployment, self._take, explains=True, sink=None, only=own)
        self._step, self._order = 0, count()
        # By place of arrival, for the requests that run.
        self._replica_of: dict[int, int] = {}
        # By replica, the rank of its latest outcome.
        self._latest: dict[int, _Rank] = {}
        self._ranks, self._outcomes = defaultdict[type, list[_Rank]](list), defaultdict[type, list[Outcome]](list)

    def __call__(self, data: bytes) -> bytes:
        """Packs a rank for each outcome, and then the outcomes of each type, without their requests."""
        for keyed in unpacked(data) if data else ():
            if (time := keyed.prompt.request.time) is not None:
                self._predictor.run_until(time)
            self._step += 1
            send(self._predictor, keyed)
            self._step += 1
        if not data:
            self._predictor.run_until(math.inf)
        result = packed(list(chain(*self._ranks.values())), *self._outcomes.values())
        self._ranks.clear()
        self._outcomes.clear()
        return result

    def _take(self, outcome: Outcome) -> None:
        if isinstance(outcome, Admitted):
            self._replica_of[outcome.arrival] = outcome.replica
        replica = self._replica_of.pop(outcome.arrival) if isinstance(outcome, Finished) else outcome.replica
        # A replica's outcomes keep their order, even where its clock has ranked a tie otherwise.
        step, turn = max((self._step, self._predictor.turn), self._latest.get(replica, (0, ()))[:2])
        self._latest[replica] = rank = step, turn, replica, next(self._order)
        self._ranks[type(outcome)].append(rank)
        self._outcomes[type(outcome)].append(_without_request(outcome))


def _without_request(outcome: Outcome) -> Outcome:
    if isinstance(outcome, BlocksChanged):
        return outcome
    return replace(outcome, keyed=None, keys=()) if isinstance(outcome, Admitted) else replace(outcome, keyed=None)
