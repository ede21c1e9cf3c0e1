"""A log's requests, kept on disk in packs."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from inspector.logs.profile import LogProfile
from inspector.logs.request import Request
from inspector.logs.sharing import ChatParts, KnownParts, without_parts
from inspector.runtime.packing import packed, unpacked_all
from inspector.runtime.scratch import Scratch
from inspector.runtime.spool import Pack, Spool


class PackedRequests(NamedTuple):
    data: bytes
    profile: LogProfile

    @staticmethod
    def of(requests: list[Request]) -> "PackedRequests":
        data = packed(list(map(without_parts, requests)), *ChatParts.of(requests))
        return PackedRequests(data, LogProfile.of(requests))


class NumberedPack(Pack, frozen=True):
    """Its requests get their numbers when it is opened, as the worker that packed them could not know those."""

    indexes: "array[int]"
    # The numbers of the requests before which the cache was cleared.
    after_clear: Set[int]

    def open(self, known: KnownParts | None = None) -> list[Request]:
        requests, *parts = unpacked_all(self.data)
        if known is not None:
            known.count_uses(self.count)
        requests = ChatParts(*parts).put_into(requests, known)
        numbered = [replace(request, index=index) for request, index in zip(requests, self.indexes, strict=True)]
        for at in map(self.indexes.index, self.after_clear):
            numbered[at] = replace(numbered[at], after_clear=True)
        return numbered


class StoredRequests(Spool[Request]):
    def __init__(self, scratch: Scratch | None = None) -> None:
        super().__init__(scratch)
        self.profile = LogProfile()
        self.indexes = array("q")

    def add_numbered(self, requests: PackedRequests, indexes: list[int], after_clear: Iterable[int] = ()) -> None:
        if indexes:
            self.add(NumberedPack(requests.data, len(indexes), array("q", indexes), frozenset(after_clear)))
            self.profile.absorb(requests.profile)
            self.indexes.extend(indexes)

    def join(self, later: "StoredRequests") -> None:
        self.absorb(later)
        self.profile.absorb(later.profile)
        self.indexes += later.indexes

    def replaced_by(self, requests: Iterable[Request]) -> "StoredRequests":
        """A new store for `requests`, which are about as large as these: changed, or in another order."""
        store, requests, size = StoredRequests(self._scratch), iter(requests), self.items_per_pack
        while some := list(islice(requests, size)):
            store.add_numbered(PackedRequests.of(some), [request.index for request in some])
        return store

    def changed(self, change: Callable[[Request], Request]) -> "StoredRequests":
        """`change` must depend only on `profile_key`, so that the profile shows whether any request needs it."""
        if all(change(request) is request for request in self.profile):
            return self
        return self.replaced_by(map(change, self))

    def opened(self, most_requests: int | None = None) -> Iterator[tuple[Pack, list[Request]]]:
        """Equal messages and tool sets are one object, unless about `most_requests` in a row came without them."""
        known = KnownParts(most_requests)
        return ((pack, pack.open(known)) for pack in self.packs() if isinstance(pack, NumberedPack))

    def find(self, index: int) -> Request:
        request: Request = self[self.indexes.index(index)]
        return request
