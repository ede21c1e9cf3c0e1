"""A log's requests, kept on disk in packs."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec.structs import force_setattr

from inspector.logs.profile import LogProfile
from inspector.logs.request import Request
from inspector.logs.sharing import Sharing
from inspector.runtime.scratch import Scratch
from inspector.runtime.spool import Pack, Spool, packed


class RequestPack(Pack, frozen=True):
    """Its requests get their numbers when it is opened, as a worker that packs them cannot know those."""

    indexes: "array[int]"
    # The numbers of those before which the cache was cleared.
    after_clear: frozenset[int] = frozenset()

    def open(self) -> list[Any]:
        requests = super().open()
        for request, index in zip(requests, self.indexes, strict=True):
            force_setattr(request, "index", index)
            if index in self.after_clear:
                force_setattr(request, "after_clear", True)
        return requests


class StoredRequests(Spool[Request]):
    def __init__(self, scratch: Scratch | None = None) -> None:
        super().__init__(scratch)
        self.profile = LogProfile()
        self.indexes = array("q")

    def add_profiled(self, pack: RequestPack, profile: LogProfile) -> None:
        if pack.count:
            self.add(pack)
            self.profile.absorb(profile)
            self.indexes += pack.indexes

    def join(self, later: "StoredRequests") -> None:
        self.absorb(later)
        self.profile.absorb(later.profile)
        self.indexes += later.indexes

    def replaced_by(self, requests: Iterable[Request]) -> "StoredRequests":
        """`requests` are these, changed or in another order."""
        other, requests, size = StoredRequests(self._scratch), iter(requests), self.items_per_pack
        while some := Sharing().of_all(islice(requests, size)):
            pack = RequestPack(packed(some), len(some), array("q", (request.index for request in some)))
            other.add_profiled(pack, LogProfile.of(some))
        return other

    def changed(self, change: Callable[[Request], Request]) -> "StoredRequests":
        """`change` must depend only on `profile.profile_key`, so that the survey shows whether any request needs it."""
        return self if all(change(one) is one for one in self.profile) else self.replaced_by(map(change, self))

    def opened(self, sharing: Sharing) -> Iterator[tuple[Pack, list[Request]]]:
        return ((pack, sharing.of_all(pack.open())) for pack in self.packs())

    def find(self, index: int) -> Request:
        request: Request = self[self.indexes.index(index)]
        return request
