"""How requests reuse blocks, whatever the cache's size: how deep each hit lay, and which prefixes are shared."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from inspector.analysis.lru_depths import DepthCounter, Depths
from inspector.analysis.shared_prefixes import PrefixCounter, Stretch
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.keys import KeyedRequest
from inspector.runtime.packing import packed, unpacked
from inspector.runtime.resident import Resident
from inspector.runtime.spool import Spool
from inspector.runtime.workers import Workers

Reuse = tuple[Depths, list[Stretch]]
# A worker is sent this many packs at a time.
_PACKS = 16


class _Counters:
    def __init__(self, deployment: Deployment) -> None:
        self._size = deployment.cache.block_size
        self._depths, self._prefixes = DepthCounter(deployment), PrefixCounter()

    def add(self, requests: Iterable[KeyedRequest]) -> None:
        for keyed in requests:
            self._depths.add(keyed, keys := keyed.keys(self._size))
            self._prefixes.add(keys, keyed.prompt.num_tokens // self._size)

    def result(self) -> Reuse:
        return self._depths.result(), self._prefixes.best()

    def __call__(self, data: bytes) -> Reuse | None:
        if not data:
            return self.result()
        self.add(chain.from_iterable(map(unpacked, unpacked(data))))
        return None


def reuse_of(requests: Iterable[KeyedRequest], deployment: Deployment) -> Reuse:
    (counters := _Counters(deployment)).add(requests)
    return counters.result()


class GrowingReuse:
    """The same for a long log. A worker counts its requests while later ones are still being replayed."""

    def __init__(self, requests: Spool[KeyedRequest], deployment: Deployment, workers: Workers) -> None:
        self._requests, self._sent = requests, 0
        self._resident = Resident(workers, 0, partial(_Counters, deployment))

    def catch_up(self, least: int = _PACKS) -> None:
        if self._requests.num_packs >= self._sent + least:
            packs = [pack.data for pack in self._requests.packs(self._sent)]
            self._resident.submit(packed(packs))
            self._sent += len(packs)

    def result(self) -> Reuse:
        with self._resident:
            self.catch_up(0)
            found = self._resident.submit(b"").result()
        assert found is not None
        return found
