"""The pool as its events describe it: owners, refcounts, keys and free-queue order."""

from collections import OrderedDict
from dataclasses import dataclass, field

from engine import events as ev


@dataclass(slots=True)
class Block:
    content: ev.CachedBlock | None = None
    holders: list[int] = field(default_factory=list)
    # The rest is history, which a snapshot does not carry: None is unknown.
    computed_by: int | None = None
    hits: int | None = None
    last_holder: int | None = None
    idle_since: float | None = None


class BlockView:
    def __init__(self, num_blocks: int = 0) -> None:
        self.blocks = [Block() for _ in range(num_blocks)]
        # The free queue is `empty`, then `idle`: cached blocks that nobody holds, next to be evicted first.
        self.empty: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.evictions = 0

    @classmethod
    def from_snapshot(cls, snapshot: ev.Snapshot) -> "BlockView":
        view = cls(snapshot.ready.num_blocks)
        view.evictions = snapshot.evictions
        for content in snapshot.cached:
            view.blocks[content.block].content = content
        for request in snapshot.requests:
            for block in request.blocks:
                view.blocks[block].holders.append(request.queued.request)
        view.empty.clear()
        for block in snapshot.free_order:
            (view.idle if view.blocks[block].content else view.empty)[block] = None
        return view

    @property
    def in_use(self) -> int:
        return len(self.blocks) - len(self.empty) - len(self.idle)

    def free_order(self) -> list[int]:
        return [*self.empty, *self.idle]

    def apply(self, event: ev.Event, time: float) -> None:
        match event:
            case ev.BlocksHit(request, blocks):
                for number in blocks:
                    block = self.blocks[number]
                    block.holders.append(request)
                    block.hits = None if block.hits is None else block.hits + 1
                    self.idle.pop(number, None)
            case ev.BlocksEvicted(_, blocks):
                self.evictions += len(blocks)
                for number in blocks:
                    del self.idle[number]
            case ev.BlocksAllocated(request, blocks):
                for number in blocks:
                    self.empty.pop(number, None)
                    self.blocks[number] = Block(holders=[request], computed_by=request, hits=0)
            case ev.BlocksStored(_, contents):
                for content in contents:
                    self.blocks[content.block].content = content
            case ev.BlocksDiscarded(_, blocks):
                for number in blocks:
                    self.blocks[number].content = None
            case ev.BlocksReleased(request, blocks):
                for number in blocks:
                    self._release(number, request, time)
            case ev.CacheCleared():
                for block in self.blocks:
                    block.content = None
                self.empty = OrderedDict.fromkeys([*self.idle, *self.empty])
                self.idle.clear()

    def _release(self, number: int, request: int, time: float) -> None:
        block = self.blocks[number]
        block.holders.remove(request)
        if block.holders:
            return
        block.last_holder, block.idle_since = request, time
        if block.content:
            self.idle[number] = None
        else:
            self.empty[number] = None
            self.empty.move_to_end(number, last=False)
