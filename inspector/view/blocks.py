"""The pool as its events describe it: owners, refcounts, keys and free-queue order."""

import copy
from array import array
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev

# A block's state, as a byte, so that a zoomed map can count a stretch of them at once.
FREE, CACHED, REUSED, HELD = range(4)
_RECENT_HITS = 8
# Added to the turn of a block that is released with its key. That leaves the turns below for demoted blocks.
_CACHED_TURNS = 1 << 50


class EvictedBlock(Struct, frozen=True, gc=False):
    """What a block held before its present life."""

    content: ev.CachedBlock
    computed_by: int | None
    hits: int
    # The event that evicted it, and that event's number.
    event: ev.BlocksEvicted
    number: int


class Block(Struct, frozen=True, gc=False):
    """Immutable, so that rewinding only has to put earlier objects back."""

    content: ev.CachedBlock | None = None
    holders: tuple[int, ...] = ()
    # Its place in the free queue, lowest first: below 0 if it came back empty, 0 if never used, above 0 if cached.
    turn: int = 0
    # The rest is history, which a snapshot does not carry: without `computed_by`, hits count from the snapshot on.
    computed_by: int | None = None
    # The event that allocated it.
    born: int = -1
    born_at: float | None = None
    hits: int = 0
    hit_by: tuple[int, ...] = ()
    last_holder: int | None = None
    idle_since: float | None = None
    replaced: EvictedBlock | None = None
    # That of the prefix that it was computed for.
    colour: int = 0


class BlockView:
    """No event costs more than its own blocks, however large the pool."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.states = bytearray()
        self.evictions = 0
        # While it is a dict: each block changed since it was set, as it was then.
        self.undo: dict[int, Block] | None = None
        self._turns = array("q")
        self._last_turn = 0

    def copy(self) -> "BlockView":
        other = copy.copy(self)
        other.blocks, other.states, other._turns, other.undo = self.blocks[:], self.states[:], self._turns[:], None
        return other

    def mark(self) -> tuple[int, int, int]:
        """What `rewind` needs, besides the `undo` of later events, to come back to this moment."""
        return len(self.blocks), self.evictions, self._last_turn

    def rewind(self, mark: tuple[int, int, int], undo: dict[int, Block]) -> None:
        size, self.evictions, self._last_turn = mark
        self._resize(max(size, len(self.blocks)))
        self._put(pair for pair in undo.items() if pair[0] < size)
        self._resize(size)

    @property
    def in_use(self) -> int:
        return self.states.count(HELD)

    @property
    def num_free(self) -> int:
        # Each admission asks. A busy pool has none, and looking for one is far quicker than counting.
        return self.states.count(FREE) if FREE in self.states else 0

    @property
    def num_idle(self) -> int:
        """Cached, and held by none."""
        return len(self.states) - self.in_use - self.num_free

    def eviction_order(self, start: int = 0, end: int | None = None) -> list[int]:
        """The idle blocks from place `start` to `end` in the eviction order. Place 0 is evicted next."""
        # Here, as the import takes a tenth of a second that the first frame can do without.
        import numpy as np

        turns = np.array(self._turns)
        wanted = turns > 0
        if end is not None and end < np.count_nonzero(wanted):
            wanted &= turns < np.partition(turns[wanted], end)[end]
        idle = np.flatnonzero(wanted)
        return list(map(int, idle[np.argsort(turns[idle])][start:]))

    def places_in_line(self, blocks: Iterable[int]) -> dict[int, int]:
        """The place in the eviction order of each of these blocks that is idle."""
        if not (idle := [block for block in blocks if self._turns[block] > 0]):
            return {}
        import numpy as np

        turns = np.array(self._turns)
        return dict(zip(idle, np.sort(turns[turns > 0]).searchsorted(turns[idle]).tolist(), strict=True))

    def free_order(self) -> list[int]:
        return sorted((at for at, state in enumerate(self.states) if state != HELD), key=self._turns.__getitem__)

    def apply(self, event: ev.Event, number: int, time: float, colour: int = 0) -> None:
        blocks = self.blocks
        match event:
            case ev.BlocksHit():
                self._put((at, _hit(blocks[at], event.request)) for at in event.blocks)
            case ev.BlocksEvicted():
                self.evictions += len(event.blocks) + event.unseen
                self._put((at, _evicted(blocks[at], number, event)) for at in event.blocks)
            case ev.BlocksAllocated():
                holders, by = (event.request,), event.request
                self._put(
                    (at, Block(None, holders, 0, by, number, time, replaced=blocks[at].replaced, colour=colour))
                    for at in event.blocks
                )
            case ev.BlocksStored():
                self._put((new.block, replace(blocks[new.block], content=new)) for new in event.blocks)
            case ev.BlocksDiscarded():
                self._put((at, replace(blocks[at], content=None)) for at in event.blocks)
            case ev.BlocksReleased():
                self._put((at, self._released(blocks[at], event.request, time)) for at in event.blocks)
            case ev.BlocksDemoted():
                self._requeue(event.blocks, base=0)
            case ev.CacheCleared():
                self._empty(reversed(self.eviction_order()))
                self._put((at, replace(block, content=None)) for at, block in enumerate(blocks) if block.content)
            case ev.ChainStored():
                self._chain(event, number, time, colour)
            case ev.Ready():
                self._reset(event.num_blocks)
            case ev.Resized():
                self._resize(max(event.num_blocks, len(blocks)))
            case ev.Snapshot():
                self._restore(event, number)

    def _put(self, changes: Iterable[tuple[int, Block]]) -> None:
        blocks, states, turns, undo = self.blocks, self.states, self._turns, self.undo
        for at, block in changes:
            if undo is not None and at not in undo:
                undo[at] = blocks[at]
            blocks[at], turns[at] = block, block.turn
            states[at] = HELD if block.holders else FREE if block.content is None else REUSED if block.hits else CACHED

    def _released(self, block: Block, request: int, time: float) -> Block:
        if len(block.holders) > 1:
            return replace(block, holders=tuple(holder for holder in block.holders if holder != request))
        self._last_turn += 1
        if block.content is None:
            return Block(turn=-self._last_turn, replaced=block.replaced)
        return replace(block, holders=(), turn=_CACHED_TURNS + self._last_turn, last_holder=request, idle_since=time)

    def _chain(self, event: ev.ChainStored, number: int, time: float, colour: int) -> None:
        """As if a request had taken the whole chain and let it go, which is the best guess at the LRU order."""
        blocks, request = self.blocks, event.request
        self._resize(max([len(blocks), *(content.block + 1 for content in event.blocks)]))
        self._put(
            (
                new.block,
                Block(new, (request,), 0, request, number, time, replaced=blocks[new.block].replaced, colour=colour),
            )
            for new in event.blocks
        )
        self._put((at, _hit(blocks[at], request)) for at in event.known)
        chain = [*event.known, *(content.block for content in event.blocks)]
        self._put((at, self._released(blocks[at], request, time)) for at in reversed(chain))

    def _empty(self, numbers: Iterable[int]) -> None:
        """Frees these blocks. Each goes to the front of the free queue."""
        for at in numbers:
            self._last_turn += 1
            self._put(((at, Block(turn=-self._last_turn)),))

    def _resize(self, size: int) -> None:
        more = max(size - len(self.blocks), 0)
        self.blocks[size:], self.states[size:] = [Block()] * more, bytes(more)
        self._turns[size:] = array("q", bytes(8 * more))

    def _reset(self, size: int) -> None:
        self._put(enumerate([Block()] * len(self.blocks)))
        self._resize(size)

    def _restore(self, snapshot: ev.Snapshot, number: int) -> None:
        self._reset(snapshot.ready.num_blocks)
        self.evictions, blocks = snapshot.evictions, self.blocks
        self._put((content.block, Block(content, born=number)) for content in snapshot.cached)
        for request in snapshot.requests:
            holder = request.queued.request
            self._put(
                (at, Block(blocks[at].content, (*blocks[at].holders, holder), born=number)) for at in request.blocks
            )
        self._empty([at for at in reversed(snapshot.free_order) if blocks[at].content is None])
        self._requeue([at for at in snapshot.free_order if blocks[at].content], base=_CACHED_TURNS)

    def _requeue(self, numbers: Sequence[int], base: int) -> None:
        """Gives these blocks the next turns above `base`, in order."""
        turns = enumerate(numbers, base + self._last_turn + 1)
        self._put((at, replace(self.blocks[at], turn=turn)) for turn, at in turns)
        self._last_turn += len(numbers)


def _hit(block: Block, request: int) -> Block:
    hit_by = (*block.hit_by[1 - _RECENT_HITS :], request)
    return replace(block, holders=(*block.holders, request), turn=0, hits=block.hits + 1, hit_by=hit_by)


def _evicted(block: Block, number: int, event: ev.BlocksEvicted) -> Block:
    assert block.content is not None
    return Block(replaced=EvictedBlock(block.content, block.computed_by, block.hits, event, number))
