"""Turns one cache's stores and removals into our events.

The server names no blocks and no requests, so we number both. Its hashes depend on a seed, so we key blocks by their
content: that is how one prefix is known on two replicas.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine import events as ev
from engine.cache.keys import block_key, root_key
from inspector.sources.attach.wire import Hash, Removed, Stored

# One block more on the end of a chain, this soon, is that request decoding and not another request.
_DECODING_SECONDS = 10
_OPEN_CHAINS = 2048
UNSEEN_START = "after a block that we did not see stored"


@dataclass(slots=True)
class _Resident:
    # vLLM can hold several copies of one hash. Oldest first.
    copies: list[int]
    key: bytes
    parent: Hash | None
    position: int
    tokens: bytes
    # The salt and the namespace of its chain.
    partition: tuple[str | None, str | None]
    fragment: bool


class Chains:
    def __init__(self, block_size: int) -> None:
        self.unknown_removals = 0
        self._block_size = block_size
        self._resident: dict[Hash, _Resident] = {}
        self._free: list[int] = []
        self._used = self._requests = 0
        # By its last hash, each chain that may still be growing: its request, and when it last grew.
        self._tips: OrderedDict[Hash, tuple[int, float]] = OrderedDict()
        self._announces_hits = False

    def clear(self) -> None:
        self._resident, self._free, self._used, self._tips = {}, [], 0, OrderedDict()

    def translate(self, events: Iterable[Stored | Removed], time: float) -> Iterator[ev.Event]:
        removed: list[int] = []
        announced: Hash | None = None
        told = self.unknown_removals
        for event in self._joined(events):
            if isinstance(event, Removed):
                removed += self._remove(event.hashes)
            elif event.hashes:
                is_hit = self._is_announced_hit(event)
                chain = self._store(event, time, is_hit, announced is not None and event.parent == announced)
                announced = event.hashes[-1] if is_hit else None
                # The evictions that an allocation causes come just before its store.
                if removed or self.unknown_removals > told:
                    yield ev.BlocksEvicted(chain.request, tuple(removed), self.unknown_removals - told)
                    removed, told = [], self.unknown_removals
                yield chain
        if removed or self.unknown_removals > told:
            yield ev.BlocksEvicted(0, tuple(removed), self.unknown_removals - told)

    def _joined(self, events: Iterable[Stored | Removed]) -> Iterator[Stored | Removed]:
        """Some releases send one event for each block of a request."""
        held: Stored | None = None
        for event in events:
            if held and held.tokens and isinstance(event, Stored) and event.tokens and self._goes_on(held, event):
                held.hashes += event.hashes
                held.tokens += event.tokens
                held.extras += event.extras
                held.pieces += 1
                continue
            if held:
                yield held
            held = event if isinstance(event, Stored) else None
            if held is None:
                yield event
        if held:
            yield held

    def _goes_on(self, held: Stored, event: Stored) -> bool:
        follows = event.parent == held.hashes[-1] and event.block_size == held.block_size
        return follows and not self._is_announced_hit(held)

    def _is_announced_hit(self, event: Stored) -> bool:
        """vLLM can announce a hit as a store of cached blocks from the first on. One block alone may be a new copy."""
        if event.parent is not None or event.pieces > 1 or not all(map(self._resident.__contains__, event.hashes)):
            return False
        self._announces_hits |= len(event.hashes) > 1
        return self._announces_hits

    def _remove(self, hashes: list[Hash]) -> Iterator[int]:
        for value in hashes:
            if (resident := self._resident.get(value)) is None:
                self.unknown_removals += 1
                continue
            self._free.append(resident.copies.pop(0))
            if not resident.copies:
                del self._resident[value]
            yield self._free[-1]

    def _store(self, event: Stored, time: float, is_hit: bool, after_hit: bool) -> ev.ChainStored:
        growing = None if event.parent is None else self._tips.pop(event.parent, None)
        decoding = growing and len(event.hashes) == 1 and time - growing[1] < _DECODING_SECONDS
        if growing and (decoding or after_hit) and event.parent in self._resident:
            chain = ev.ChainStored(growing[0], (), tuple(self._add(event)))
        else:
            self._requests += 1
            known = self._ancestors(event.hashes[-1] if is_hit else event.parent)
            blocks = () if is_hit else tuple(self._add(event))
            last = self._resident[event.hashes[-1]]
            tokens = b"".join([*(block.tokens for block in known), *(block.tokens for block in blocks)])
            length = (len(known) + len(blocks)) * self._block_size
            whole = not last.fragment and (not known or known[0].position == 0) and len(tokens) == 4 * length
            queued = ev.RequestQueued(self._requests, tokens, *last.partition, length)
            chain = ev.ChainStored(self._requests, tuple(block.copies[0] for block in known), blocks, queued, not whole)
        self._tips[event.hashes[-1]] = (chain.request, time)
        if len(self._tips) > _OPEN_CHAINS:
            self._tips.popitem(last=False)
        return chain

    def _ancestors(self, value: Hash | None) -> list[_Resident]:
        found: list[_Resident] = []
        # Positions only fall, so a stream whose hashes form a loop cannot hold us here.
        while value is not None and (block := self._resident.get(value)):
            if found and block.position >= found[-1].position:
                break
            found.append(block)
            value = block.parent
        return found[::-1]

    def _add(self, event: Stored) -> Iterator[ev.CachedBlock]:
        parent = event.parent
        if parent is not None and (before := self._resident.get(parent)):
            key, position, partition, fragment = before.key, before.position + 1, before.partition, before.fragment
        else:
            fragment = parent is not None
            partition = (event.salt, UNSEEN_START if fragment else event.adapter)
            key, position = root_key(repr(parent) if fragment else "", partition[1], partition[0]), 0
        for at, value in enumerate(event.hashes):
            tokens = event.tokens[at] if event.tokens else b""
            own = block_key(key, (tokens or repr(value).encode()) + event.extras[at])
            fresh = _Resident([], own, parent, position + at, tokens, partition, fragment)
            if not self._free:
                self._free.append(self._used)
                self._used += 1
            self._resident.setdefault(value, fresh).copies.append(number := self._free.pop())
            yield ev.CachedBlock(number, own, key, position + at, tokens)
            key, parent = own, value
