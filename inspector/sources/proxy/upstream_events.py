"""Follows the upstream's KV events and metrics, and joins its real blocks to the proxy's requests by their tokens."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from urllib.parse import urlsplit

import zmq
from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.errors import UserError
from inspector.predict.blocks.clock import end_time
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.attach.address import PublishedBy, is_loopback
from inspector.sources.attach.discovery import discover, server_root
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.metrics import Metrics
from inspector.sources.attach.polling import Polling
from inspector.sources.monitor import Monitor
from inspector.sources.proxy.credentials import CredentialFilter
from inspector.sources.proxy.upstream import Upstream
from inspector.view.attribution import keys_of
from inspector.view.watched_cache import WatchedCache

_REMEMBERED = 500_000
# In place of the chain that evicted a block, where the whole cache was cleared.
_BY_A_RESET = -1


class _Store(Struct, frozen=True, gc=False):
    """The latest time that a key was stored."""

    block: int
    chain: int
    time: float
    # If it had been evicted before that: the chain that needed its room, or 0 where that is unknown.
    evicted_by: int | None


class _Blocks:
    """The blocks of one of the server's ranks. Its events name no requests, so chains of stores stand for them."""

    def __init__(self, info: ev.Ready) -> None:
        self.info = info
        self.stores: LRUCache[bytes, _Store] = LRUCache(_REMEMBERED)
        self.request_of: LRUCache[int, int] = LRUCache(_REMEMBERED)
        self._keys: dict[int, bytes] = {}
        self._gone: LRUCache[bytes, int] = LRUCache(_REMEMBERED)

    def take(self, event: ev.Event, time: float) -> None:
        match event:
            case ev.BlocksEvicted():
                for block in event.blocks:
                    self._gone[self._keys.pop(block, b"")] = event.request
            case ev.ChainStored():
                for new in event.blocks:
                    self._keys[new.block] = new.key
                    self.stores[new.key] = _Store(new.block, event.request, time, self._gone.pop(new.key, None))
            case ev.CacheCleared():
                self._gone.update(dict.fromkeys(self._keys.values(), _BY_A_RESET))
                self.stores.clear()
                self._keys.clear()

    def stores_of(self, prompt: TokenizedRequest) -> list[_Store]:
        queued = replace(prompt.queued(""), namespace=prompt.request.adapter)
        return [self.stores[key] for key in takewhile(self.stores.__contains__, keys_of(queued, self.info))]


class UpstreamEvents(Monitor):
    """Takes events as `attach` does, but shows none. It keeps of each batch only what a join needs."""

    def __init__(self, server: Upstream, encoder: Encoder, on_load: Callable[[ev.ServerLoad], None]) -> None:
        super().__init__(encoder, decodes=False)
        upstream = server.url
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._ranks: dict[WatchedCache, _Blocks] = {}
        self._pending: deque[tuple[WatchedCache, ev.Batch]] = deque()
        # How far our clock is ahead of the server's: the least time that any batch seemed to take.
        self._is_local = is_loopback(urlsplit(upstream).hostname or "")
        self._offset = 0.0 if self._is_local else math.inf
        self.endpoints: list[Endpoint] = []
        self.why_not: str | None = None
        try:
            # `serve` has events of another sort, and `attach` shows all of them.
            found = [address for address in discover(upstream, may_bind=False) if address.kind is not PublishedBy.OURS]
            self.endpoints = [Endpoint(self, self._context, address) for address in found]
        except UserError as error:
            # This is recorded, and the path of an address can hold a key.
            self.why_not = str(error).replace(server_root(upstream), CredentialFilter().server_url(upstream))

        def on_metrics(metrics: Metrics) -> None:
            if load := metrics.load():
                on_load(load)

        Polling(self, server_root(upstream), self.endpoints, on_metrics, server.poll)

    def tell(self, watched: WatchedCache, *events: ev.Event) -> None:
        """Hit counts and gaps are of no use to a join."""

    def add(self, watched: WatchedCache, batch: ev.Batch, *, trusted: bool = False) -> None:
        if watched.id.is_replica:
            self._pending.append((watched, batch))
            self._offset = 0.0 if self._is_local else min(self._offset, time.time() - batch.time)

    def advance(self, until: float) -> None:
        """The inspection runs behind the server, and each reply must meet the cache as it was at that time."""
        while self._pending and self._pending[0][1].time + self._offset <= until:
            watched, batch = self._pending.popleft()
            for event in batch.events:
                if isinstance(event, ev.Ready):
                    self._ranks[watched] = _Blocks(event)
                elif watched in self._ranks:
                    self._ranks[watched].take(event, batch.time + self._offset)

    def give_up_if_shut_out(self) -> str | None:
        """Says why, once, for each endpoint whose port another observer has."""
        for endpoint in self.endpoints:
            if endpoint.is_shut_out:
                self.endpoints.remove(endpoint)
                return endpoint.trouble()
        return None

    def close(self) -> None:
        self._context.destroy(linger=0)

    def joined(self, prompt: TokenizedRequest, reported: ev.RequestReported) -> ev.RequestReported:
        self.advance(end_time(prompt.request))
        found = [(rank, rank.stores_of(prompt)) for rank in self._ranks.values()]
        if not found:
            return reported
        rank, stores = max(found, key=lambda pair: len(pair[1]))
        reported = replace(reported, server_blocks=tuple(store.block for store in stores))
        if reported.cached_tokens is None or not (missed := stores[reported.cached_tokens // rank.info.block_size :]):
            return reported
        # An older store is another request's, and tells nothing of this miss.
        if missed[0].time < (prompt.request.time or 0):
            return reported
        for store in missed:
            rank.request_of.setdefault(store.chain, prompt.index)
        if (chain := missed[0].evicted_by) is None:
            return reported
        by, cleared = rank.request_of.get(chain), chain == _BY_A_RESET
        return replace(reported, evicted_block=len(stores) - len(missed), evicted_by=by, cleared=cleared)
