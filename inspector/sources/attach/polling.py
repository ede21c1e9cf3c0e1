"""Asks a server now and then for its hit counts, and where its events are if they have stopped coming."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from engine.errors import UserError
from inspector.sources.attach.address import Address
from inspector.sources.attach.discovery import discover
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.metrics import Metrics
from inspector.sources.monitor import Monitor

_EVERY_SECONDS = 2


class Polling:
    """On a thread, so that a slow server stalls nothing."""

    def __init__(
        self,
        monitor: Monitor,
        server: str,
        endpoints: Sequence[Endpoint],
        on_metrics: Callable[[Metrics], None] = lambda _: None,
        read: Callable[[str], Metrics] = Metrics.of,
    ) -> None:
        self._on_metrics, self._read = on_metrics, read
        self._monitor, self._server, self._endpoints = monitor, server, endpoints
        self._latest: tuple[Metrics, list[Address]] | None = None
        self._due = 0.0
        # By endpoint, the size that the metrics last gave. The user may have given another.
        self._sizes: dict[Endpoint, tuple[int, int]] = {}
        self._asking: threading.Thread | None = None
        monitor.feeds.append(self)

    def trouble(self) -> None:
        """A server that has gone shows on its event socket."""

    def pump(self) -> bool:
        if time.monotonic() >= self._due and not (self._asking and self._asking.is_alive()):
            self._due, self._asking = time.monotonic() + _EVERY_SECONDS, threading.Thread(target=self._ask, daemon=True)
            self._asking.start()
        if self._latest is None:
            return False
        (metrics, addresses), self._latest = self._latest, None
        self._on_metrics(metrics)
        for endpoint in self._endpoints:
            stream, rank = endpoint.stream, endpoint.address.rank
            if all(size := metrics.size(rank)) and self._sizes.setdefault(endpoint, size) != size:
                self._sizes[endpoint] = size
                endpoint.resized(*size)
            if metrics.samples:
                stream.stats.model = metrics.model()
                stream.take_metrics(metrics.counted(rank), metrics.tier(rank))
            for address in addresses:
                if address.rank == rank and endpoint.disconnected:
                    endpoint.move(address)
        return True

    def _ask(self) -> None:
        # Only a discovered endpoint, which has a `kind`, is looked for again. One that the user named stays as it is.
        lost = any(endpoint.disconnected and endpoint.address.kind for endpoint in self._endpoints)
        with contextlib.suppress(UserError):
            self._latest = (self._read(self._server), discover(self._server, may_bind=False) if lost else [])
