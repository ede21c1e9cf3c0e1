"""Turns one cache's stores and removals into our events.

The server names no blocks and no requests, so we number both. Its hashes depend on a seed, so we key blocks by their
content: that is how one prefix is known on two replicas.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import block_key, root_key
from inspector.sources.attach.wire import BlockEvent, Hash, RemoveEvent, StoreEvent

# One block more on the end of a chain, this soon, is that request decoding and not another request.
_DECODING_SECONDS = 10
# With blocks of one token, a reply is stored whole when it ends. More than this is the next chunk of a long prefill.
_LONGEST_REPLY = 2047
_OPEN_CHAINS = 2048
_UNSEEN_START = "after a block that we did not see stored"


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
    def __init__(self, block_size: int, groups: Mapping[int, int] | None = None, full_group: int = 0) -> None:
        """A hybrid model's groups share one pool. `groups` has our number for each of the server's."""
        self.unknown_removals = 0
        # Whether a block was taken for a reply's, though it may have been a new turn's.
        self.has_guessed = False
        self.block_size = block_size
        self._groups, self._full_group = groups or {}, full_group
        # The copies of each block of the other groups. Those have gaps, so they make no chains.
        self._other_groups: dict[tuple[int, Hash], list[int]] = {}
        self._resident: dict[Hash, _Resident] = {}
        self._free: list[int] = []
        self._used = self._requests = 0
        # By its last hash, each chain that may still be growing: its request, and when it last grew.
        self._tips: OrderedDict[Hash, tuple[int, float]] = OrderedDict()
        self._announces_hits = False
        # The offload tiers that a store here may have been loaded from.
        self.tiers: list[Chains] = []

    @property
    def most_held(self) -> int:
        """The most blocks that it has had at once."""
        return self._used

    def __contains__(self, value: Hash) -> bool:
        return value in self._resident

    def depth_of(self, value: Hash) -> int:
        """How many blocks its chain has up to this one. 0 is unknown."""
        return block.position + 1 if (block := self._resident.get(value)) and not block.fragment else 0

    def clear(self) -> None:
        self._resident, self._free, self._used, self._tips = {}, [], 0, OrderedDict()
        self._other_groups = {}

    def translate(self, events: Iterable[BlockEvent], time: float) -> Iterator[ev.Event]:
        removed: list[int] = []
        reported = self.unknown_removals
        # Evictions come just before the stores that needed the room, and only full attention's store names a request.
        held: list[ev.Event] = []
        for event, after_hit in self._without_continued_hits(self._joined(events)):
            if isinstance(event, RemoveEvent):
                removed += self._remove(event)
            elif event.hashes:
                if removed or self.unknown_removals > reported:
                    held.append(ev.BlocksEvicted(0, tuple(removed), self.unknown_removals - reported))
                    removed, reported = [], self.unknown_removals
                is_full = self._is_full_attention(event)
                chain = self._store(event, time, after_hit) if is_full else self._store_in_other_group(event)
                held.append(chain)
                if chain.request:
                    yield from (replace(e, request=chain.request) if type(e) is ev.BlocksEvicted else e for e in held)
                    held = []
        yield from held
        if removed or self.unknown_removals > reported:
            yield ev.BlocksEvicted(0, tuple(removed), self.unknown_removals - reported)

    def _is_full_attention(self, event: BlockEvent) -> bool:
        return not self._groups or self._groups.get(event.pool[2]) == self._full_group

    def _without_continued_hits(self, events: Iterable[BlockEvent]) -> Iterator[tuple[BlockEvent, bool]]:
        """An announced hit and the store after it are one request. Only that store is yielded, with True."""
        listed = list(events)
        stores = {at: e for at, e in enumerate(listed) if isinstance(e, StoreEvent) and self._is_full_attention(e)}
        following, after_hit = dict(pairwise(stores)), set()
        for at, event in enumerate(listed):
            is_continued = at in following and event.hashes[-1:] == [stores[following[at]].parent]
            if is_continued and self._is_announced_hit(stores[at]):
                after_hit.add(following[at])
            else:
                yield event, at in after_hit

    def _store_in_other_group(self, event: StoreEvent) -> ev.ChainStored:
        server_group, blocks = event.pool[2], []
        group = self._groups.get(server_group, next(iter({*self._groups.values()} - {self._full_group})))
        for value in event.hashes:
            copies = self._other_groups.setdefault((server_group, value), [])
            if not (copies and self._announces_hits):
                copies.append(self._take_block())
                key = block_key(b"", repr((server_group, value)).encode())
                blocks.append(ev.CachedBlock(copies[-1], key, b"", 0, b"", group))
        return ev.ChainStored(0, (), tuple(blocks))

    def _take_block(self) -> int:
        if self._free:
            return self._free.pop()
        self._used += 1
        return self._used - 1

    def _joined(self, events: Iterable[BlockEvent]) -> Iterator[BlockEvent]:
        """Some releases send one event for each block of a request."""
        held: StoreEvent | None = None
        for event in events:
            if held and held.tokens and isinstance(event, StoreEvent) and event.tokens and self._continues(held, event):
                held.hashes += event.hashes
                held.tokens += event.tokens
                held.extras += event.extras
                held.pieces += 1
                continue
            if held:
                yield held
            held = event if isinstance(event, StoreEvent) else None
            if held is None:
                yield event
        if held:
            yield held

    def _continues(self, held: StoreEvent, event: StoreEvent) -> bool:
        follows = event.parent == held.hashes[-1] and (event.pool, event.block_size) == (held.pool, held.block_size)
        return follows and not self._is_announced_hit(held)

    def _is_announced_hit(self, event: StoreEvent) -> bool:
        """vLLM can announce a hit as a store of cached blocks from the first on. One block alone may be a new copy."""
        from_the_start = self._is_full_attention(event) and event.parent is None and event.pieces == 1
        if not (from_the_start and all(map(self._resident.__contains__, event.hashes))):
            return False
        self._announces_hits |= len(event.hashes) > 1
        return self._announces_hits

    def _remove(self, event: RemoveEvent) -> Iterator[int]:
        is_full = self._is_full_attention(event)
        for value in event.hashes:
            name = (event.pool[2], value)
            resident = self._resident.get(value) if is_full else None
            copies = resident.copies if resident else self._other_groups.get(name)
            if not copies:
                self.unknown_removals += 1
                continue
            self._free.append(copies.pop(0))
            if not copies and resident:
                del self._resident[value]
            elif not copies:
                del self._other_groups[name]
            yield self._free[-1]

    def _store(self, event: StoreEvent, time: float, after_hit: bool) -> ev.ChainStored:
        is_hit = self._is_announced_hit(event)
        growing = None if event.parent is None else self._tips.pop(event.parent, None)
        loaded = 0 if is_hit else self._loaded(event.hashes)
        whole_reply = self.block_size == 1 and len(event.hashes) <= _LONGEST_REPLY
        decoding = growing and (whole_reply or (len(event.hashes) == 1 and time - growing[1] < _DECODING_SECONDS))
        if growing and decoding and not (after_hit or loaded) and event.parent in self._resident:
            chain = ev.ChainStored(growing[0], (), tuple(self._add(event)))
            if whole_reply:
                return chain
            self.has_guessed |= not self._announces_hits
        else:
            self._requests += 1
            known = self._ancestors(event.hashes[-1] if is_hit else event.parent)
            blocks = () if is_hit else tuple(self._add(event))
            last = self._resident[event.hashes[-1]]
            tokens = b"".join([*(block.tokens for block in known), *(block.tokens for block in blocks)])
            length = (len(known) + len(blocks)) * self.block_size
            whole = not last.fragment and (not known or known[0].position == 0) and len(tokens) == 4 * length
            queued = ev.RequestQueued(self._requests, tokens, *last.partition, length)
            held = tuple(block.copies[0] for block in known)
            chain = ev.ChainStored(self._requests, held, blocks, queued, not whole, loaded)
        self._tips[event.hashes[-1]] = (chain.request, time)
        if len(self._tips) > _OPEN_CHAINS:
            self._tips.popitem(last=False)
        return chain

    def _loaded(self, hashes: list[Hash]) -> int:
        """A tier may name only the last block of each chunk."""
        loaded, step = 0, max((tier.block_size // self.block_size for tier in self.tiers), default=0)
        for at, value in enumerate(hashes):
            if at >= loaded + step:
                break
            if any(value in tier for tier in self.tiers):
                loaded = at + 1
        return loaded

    def _ancestors(self, value: Hash | None) -> list[_Resident]:
        found: list[_Resident] = []
        # Positions only fall, so a stream whose hashes form a loop cannot hold us here.
        while value is not None and (block := self._resident.get(value)):
            if found and block.position >= found[-1].position:
                break
            found.append(block)
            value = block.parent
        return found[::-1]

    def _add(self, event: StoreEvent) -> Iterator[ev.CachedBlock]:
        parent = event.parent
        if parent is not None and (before := self._resident.get(parent)):
            key, position, partition, fragment = before.key, before.position + 1, before.partition, before.fragment
        else:
            fragment = parent is not None
            partition = (event.salt, _UNSEEN_START if fragment else event.adapter)
            key, position = root_key(repr(parent) if fragment else "", partition[1], partition[0]), 0
        for at, value in enumerate(event.hashes):
            tokens = event.tokens[at] if event.tokens else b""
            new_key = block_key(key, (tokens or repr(value).encode()) + event.extras[at])
            fresh = _Resident([], new_key, parent, position + at, tokens, partition, fragment)
            self._resident.setdefault(value, fresh).copies.append(number := self._take_block())
            yield ev.CachedBlock(number, new_key, key, position + at, tokens, self._full_group)
            key, parent = new_key, value
