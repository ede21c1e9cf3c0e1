"""A bounded history of events, and the view at any moment in it.

To show an earlier moment, a view restores the blocks and prompts of the checkpoint before it, and then applies the
events from there, with the same code that applied them live.
"""

import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from enum import Enum

from engine import events as ev
from inspector.view.cache import Annotation, CacheView, Checkpoint, Entry

# An event weighs 4, and 1 more for each block that it names, or each 16 tokens of its prompt.
HISTORY_WEIGHT = 1_000_000
# The weight between two checkpoints, which is the most that a step back has to fold again.
_STRIDE = 3000
# How many events ahead `next_store` looks, and how many back `changes` does.
_SOON = 60

Annotate = Callable[[ev.Event, int, CacheView], Annotation]

# The journal leaves these out: they change what a prompt shows, but not the cache.
_UNLISTED = (
    ev.Loading,
    ev.TokenGenerated,
    ev.RequestAdmitted,
    ev.ServerCounted,
    ev.ServerLoad,
    ev.Resized,
    ev.RequestReported,
    ev.StepTaught,
    ev.SlotsChanged,
)


class Change(Enum):
    HIT = "hit"
    RELEASED = "released"
    EVICTED = "evicted"


_CHANGES: dict[type, Change] = {
    ev.BlocksHit: Change.HIT,
    ev.BlocksReleased: Change.RELEASED,
    ev.BlocksEvicted: Change.EVICTED,
}


class Timeline:
    def __init__(self, annotate: Annotate = lambda *_: None, bound: int | None = HISTORY_WEIGHT) -> None:
        self.live = CacheView()
        # The numbers of the entries that the journal lists, of those that queue a request, and of evictions.
        self.listed, self.requests, self._evictions = array("q"), array("q"), array("q")
        self._annotate = annotate
        self.bound = bound
        self._entries: list[Entry] = []
        # Each checkpoint with the weight of all that came before it.
        self._checkpoints: list[tuple[Checkpoint, int]] = [(self.live.checkpoint(), 0)]
        self._weight = 0

    @property
    def start(self) -> int:
        """The earliest position that can still be shown."""
        return self._checkpoints[0][0].view.position

    @property
    def end(self) -> int:
        return self.live.position

    def entry(self, number: int) -> Entry:
        return self._entries[number - self.start]

    def add(self, batch: ev.Batch, accepts: Callable[[CacheView, ev.Event], bool] | None = None) -> bool:
        """Returns whether all its events were accepted."""
        step, whole = max(batch.step, self.live.step), True
        for event in batch.events:
            if accepts is None or accepts(self.live, event):
                self._add(event, step, batch.time)
            else:
                whole = False
        return whole

    def notice(self, text: str) -> None:
        self._add(text, self.live.step, self.live.time or time.time())

    def at(self, position: int, near: CacheView | None = None) -> CacheView:
        """The view at a position, apart from the live one. `near`, from an earlier call, may be changed into it."""
        position = min(max(position, self.start), self.end)
        # Folding an event costs about three times as much as undoing it.
        if near is None or near.position < self.start or 3 * (position - near.position) > self.end - position + 100:
            near = self.live.copy()
        if near.position > position:
            first, last = (bisect_right(self._checkpoints, at, key=_position) - 1 for at in (position, near.position))
            near = near.rewound([checkpoint for checkpoint, _ in self._checkpoints[first : last + 1]])
        for entry in self._entries[near.position - self.start : position - self.start]:
            near.apply(entry)
        return near

    def num_listed_before(self, position: int) -> int:
        return bisect_left(self.listed, position)

    def last_listed(self, position: int) -> Entry | None:
        index = self.num_listed_before(position)
        return self.entry(self.listed[index - 1]) if index else None

    def changes(self, position: int, since: float | None) -> dict[int, Change]:
        """By block, its latest change after the time `since`. With None, those of the last listed event."""
        end, found = self.num_listed_before(position), dict[int, Change]()
        for entry in map(self.entry, self.listed[max(end - (1 if since is None else _SOON), 0) : end]):
            if (change := _CHANGES.get(type(entry.event))) and (since is None or entry.time > since):
                found |= dict.fromkeys(ev.blocks_of(entry.event), change)
        return found

    def step(self, position: int, by: int) -> int:
        """The position `by` listed events on, with the unlisted ones that follow the last of them."""
        index = max(self.num_listed_before(position) + by, 0)
        return self.listed[index] if index < len(self.listed) else self.end

    def step_request(self, position: int, by: int) -> int:
        """The position `by` requests on. Each request is shown as it was just before the next one came."""
        index = bisect_left(self.requests, position)
        # From the middle of a request, the first step forward goes to its end.
        midway = index > 0 and position < (self.requests[index] if index < len(self.requests) else self.end)
        index = max(index + (by - 1 if by > 0 and midway else by), 0)
        return self.requests[index] if index < len(self.requests) else self.end

    def after_request(self, queued: ev.RequestQueued) -> int | None:
        """The position just before the next request came. None if that is no longer on record."""
        for index in reversed(range(len(self.requests))):
            if getattr(self.entry(self.requests[index]).event, "request", None) == queued.request:
                return self.requests[index + 1] if index + 1 < len(self.requests) else self.end
        return None

    def next_store(self, block: int, position: int) -> tuple[int, ev.CachedBlock | None] | None:
        """The request that takes this empty block next, and what it stores there, if that comes soon."""
        taker = None
        for number in range(max(position, self.start), min(position + _SOON, self.end)):
            event = self.entry(number).event
            if isinstance(event, ev.BlocksAllocated) and block in event.blocks:
                if taker is not None:
                    break
                taker = event.request
            elif isinstance(event, ev.BlocksStored | ev.ChainStored) and block in ev.blocks_of(event):
                return event.request, next(content for content in event.blocks if content.block == block)
        return None if taker is None else (taker, None)

    def played_on(self, position: int, seconds: float) -> int:
        """The position `seconds` after the next event."""
        until = self.entry(position).time + seconds if self.start <= position < self.end else 0
        while self.start <= position < self.end and self.entry(position).time <= until:
            position += 1
        return position

    def next_eviction(self, block: int, position: int) -> Entry | None:
        for number in self._evictions[bisect_left(self._evictions, position) :]:
            entry = self.entry(number)
            if not isinstance(entry.event, ev.BlocksEvicted) or block in entry.event.blocks:
                # A clear or a snapshot ends the block's life too, as far as we can follow it.
                return entry
        return None

    def _add(self, event: ev.Event | str, step: int, at: float) -> None:
        view, number, weight = self.live, self.live.position, 4
        annotation = None
        holders: tuple[int, ...] = ()
        if not isinstance(event, str):
            annotation = self._annotate(event, number, view)
            weight += _size(event)
        if isinstance(event, ev.BlocksEvicted) and view.source.refcounts:
            found = {view.pool.blocks[block].last_holder for block in event.blocks}
            holders = tuple(sorted(holder for holder in found if holder is not None))
        entry = Entry(number, step, at, event, annotation, holders)
        view.apply(entry)
        self._entries.append(entry)
        # Taking a slot is the one step that a cache of slots has.
        if not isinstance(event, _UNLISTED) or (isinstance(event, ev.RequestAdmitted) and event.choice):
            self.listed.append(number)
        if isinstance(event, ev.RequestQueued) or (isinstance(event, ev.ChainStored) and event.queued):
            self.requests.append(number)
        elif isinstance(event, ev.BlocksEvicted | ev.CacheCleared | ev.Snapshot):
            self._evictions.append(number)
        self._weight += weight
        if self._weight - self._checkpoints[-1][1] >= _STRIDE:
            self._checkpoints.append((view.checkpoint(), self._weight))
            self._trim()

    def _trim(self) -> None:
        start = self.start
        while self.bound and len(self._checkpoints) > 1 and self._weight - self._checkpoints[1][1] >= self.bound:
            del self._checkpoints[0]
        del self._entries[: self.start - start]
        for numbers in (self.listed, self.requests, self._evictions):
            del numbers[: bisect_left(numbers, self.start)]


def _position(pair: tuple[Checkpoint, int]) -> int:
    return pair[0].view.position


def _size(event: ev.Event) -> int:
    match event:
        case ev.RequestQueued():
            return len(event.tokens) // 64
        case ev.ChainStored():
            return 2 * len(event.known) + 3 * len(event.blocks)
        case ev.Snapshot():
            return len(event.cached)
        case ev.SlotsChanged():
            return len(event.slots) + len(event.saved)
        case _:
            return len(getattr(event, "blocks", ()))
