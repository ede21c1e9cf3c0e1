"""Everything the dashboard knows of an engine at one moment, folded from its events alone."""

import copy
import math
from collections.abc import Sequence
from operator import attrgetter
from statistics import median
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from engine import events as ev
from engine.cache.keys import matchable_blocks
from engine.cache.spec import CacheSpec
from inspector.analysis.sums import Sums
from inspector.diagnosis.memory import FOR_A_STREAM
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Missing, Request
from inspector.prompts.prices import Counts
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.blocks import Block, BlockView
from inspector.view.prompts import PromptView
from inspector.view.source import KV_EVENTS, source_of, spec_of

# Older prompts are forgotten; the totals still count them.
KEPT_PROMPTS = FOR_A_STREAM.requests
KEPT_TOKENS = FOR_A_STREAM.ids
# The median lifetime comes from one in every `_SAMPLED` evicted blocks, and from the last `_LIFETIMES` of those.
_SAMPLED = 16
_LIFETIMES = 32
# Churn is a mean in which an eviction counts less the older it is, by 1/e in this time.
_CHURN_SECONDS = 30
# The recent hit rate of a server that tells only its sums is of this many seconds.
RECENT_SECONDS = 300
# As many as a theme has, and as the eye can tell apart.
_COLOURS = 6

# What is known of an event's request, beyond the event.
Annotation = TokenizedRequest | MissReport | None


class Entry(Struct, frozen=True, gc=False):
    """An event, or a notice of our own, with what we worked out about it when it came."""

    # From 0. The view after it is at position `number + 1`.
    number: int
    step: int
    time: float
    event: ev.Event | str
    annotation: Annotation = None
    # For an eviction, the requests that last held those blocks.
    last_holders: tuple[int, ...] = ()


class Checkpoint(Struct, frozen=True):
    # The view without its pool and prompts, which would be too large to copy often.
    view: "CacheView"
    pool_mark: tuple[int, int, int]
    # The blocks and prompts that changed before the next checkpoint, as they were at this one.
    blocks: dict[int, Block]
    prompts: dict[int, PromptView | None]


class CacheView:
    def __init__(self) -> None:
        # How many entries it has folded, and the step and time of the last.
        self.position = self.step = 0
        self.time = 0.0
        self.loading = ev.Loading("Starting the engine")
        self.info: ev.Ready | None = None
        # Until the first event says otherwise, nothing is taken as known.
        self.source = KV_EVENTS
        self.spec = CacheSpec(1)
        # Whether old prompts are kept too, as for a recording.
        self.keeps_all = False
        self.failure: str | None = None
        self.pool = BlockView()
        self.slots = ev.SlotsChanged(())
        self.prompts: dict[int, PromptView] = {}
        self.active: dict[int, None] = {}
        self.num_prompts = self.leading_misses = self.prompt_tokens = self.cached_tokens = 0
        # The latest snapshot that it caught up from.
        self.restored_at = -1
        # The number of the latest event other than a generated token.
        self.changed_at = -1
        # Why the picture is partial, if it is.
        self.incomplete: str | None = None
        self.counted: ev.ServerCounted | None = None
        # Its counts with their times, from the last that is older than the recent window.
        self._readings: tuple[tuple[float, ev.ServerCounted], ...] = ()
        self.load: ev.ServerLoad | None = None
        # Of the prompts whose server reported its cached tokens. It is copied to be changed, as checkpoints share it.
        self.reported = Sums()
        # The time of its first event, and the age of some of the latest blocks to be evicted.
        self.began: float | None = None
        self.lifetimes: tuple[float, ...] = ()
        # The weighted count of evictions, and its time.
        self._evicted = (0.0, 0.0)
        # By colour, a hash of the prefix that has it. The least recently used comes first.
        self._prefixes = dict.fromkeys(range(_COLOURS), 0)
        self._kept_bytes = 0
        self._undo: dict[int, PromptView | None] | None = None

    def copy(self) -> "CacheView":
        return self._with(self.pool.copy(), dict(self.prompts))

    def checkpoint(self) -> Checkpoint:
        self.pool.undo, self._undo = {}, {}
        return Checkpoint(self._with(BlockView(), {}), self.pool.mark(), self.pool.undo, self._undo)

    def rewound(self, checkpoints: Sequence[Checkpoint]) -> "CacheView":
        """The view at the first checkpoint, given every one from there to now. This view cannot be used again."""
        prompts: dict[int, PromptView | None] = dict(self.prompts)
        for checkpoint in reversed(checkpoints):
            self.pool.rewind(checkpoint.pool_mark, checkpoint.blocks)
            prompts |= checkpoint.prompts
        in_order = sorted(filter(None, prompts.values()), key=attrgetter("number"))
        return checkpoints[0].view._with(self.pool, {prompt.queued.request: prompt for prompt in in_order})

    def _with(self, pool: BlockView, prompts: dict[int, PromptView]) -> "CacheView":
        other = copy.copy(self)
        other.pool, other.prompts, other.active, other._undo = pool, prompts, dict(self.active), None
        return other

    @property
    def lifetime(self) -> float | None:
        """The median age of evicted blocks, in seconds. None for a partial picture, which sees only short lives."""
        return median(self.lifetimes) if self.lifetimes and not self.incomplete else None

    @property
    def server_hit_rate(self) -> float | None:
        """From the server's metrics, or else from the usage in its replies."""
        if self.counted:
            return self.counted.hit_rate
        return self.reported.reported_rate if self.reported.requests else None

    def recently_counted(self, now: float) -> ev.ServerCounted | None:
        """What the server's counts gained in the recent window, or since we joined."""
        readings = self._readings_for(now)
        return self.counted.since(readings[0][1]) if self.counted and readings else None

    def _readings_for(self, now: float) -> tuple[tuple[float, ev.ServerCounted], ...]:
        older = sum(time <= now - RECENT_SECONDS for time, _ in self._readings)
        return self._readings[max(older - 1, 0) :]

    def churn(self, now: float) -> float:
        """Recent evictions a second."""
        watched = max(now - (self.began or now), 1)
        return self._weighted_evictions(now) / (_CHURN_SECONDS * -math.expm1(-watched / _CHURN_SECONDS))

    def _weighted_evictions(self, now: float) -> float:
        count, time = self._evicted
        return count * math.exp(min(time - now, 0) / _CHURN_SECONDS)

    def evictor(self, event: ev.BlocksEvicted) -> int | None:
        """The request that needed the room, if that is known."""
        return event.request if event.request or self.source.requests else None

    def unreplayed(self) -> list[Request]:
        """The calls that were served, and have no prompt for this cache."""
        served = (one.request for one in self.prompts.values() if not one.report and one.status != "refused")
        return [request for request in served if request and isinstance(request.prompt, Missing)]

    def reports(self) -> list[MissReport]:
        """The kept prompts' reports, in the order their requests came."""
        return [prompt.report for prompt in self.prompts.values() if prompt.report]

    def resident(self, prompt: PromptView) -> dict[int, int]:
        """By position, the blocks that still hold this prompt's KV."""
        blocks = self.pool.blocks
        return {
            position: at
            for position, at in enumerate(prompt.table)
            if at < len(blocks)
            and 0 <= blocks[at].born <= prompt.held_at
            and (blocks[at].content or prompt.id in blocks[at].holders)
        }

    def apply(self, entry: Entry) -> None:
        self.position, self.step, self.time = entry.number + 1, entry.step, entry.time
        event = entry.event
        if isinstance(event, str):
            return
        if isinstance(event, ev.TokenGenerated):
            self._generate(event)
            return
        self.changed_at = entry.number
        self.began = self.began or entry.time
        if isinstance(event, ev.BlocksEvicted):
            born = (self.pool.blocks[at].born_at for at in event.blocks[::_SAMPLED])
            self.lifetimes = (*self.lifetimes, *(entry.time - at for at in born if at is not None))[-_LIFETIMES:]
            self._evicted = (self._weighted_evictions(entry.time) + len(event.blocks) + event.unseen, entry.time)
        colour = self._colour(event) if isinstance(event, ev.BlocksAllocated | ev.ChainStored) else 0
        self.pool.apply(event, entry.number, entry.time, colour)
        match event:
            case ev.BlocksHit() | ev.BlocksAllocated() if event.group == self.spec.full_group:
                table = self.prompts[event.request].table
                # A radix cache swaps a request's last blocks for the tree's copies, when it stores them.
                while table and event.request not in self.pool.blocks[table[-1]].holders:
                    table = table[:-1]
                self._change(event.request, table=table + event.blocks, held_at=entry.number)
            case ev.RequestQueued():
                self._queue(event)
            case ev.RequestAdmitted():
                self._admit(event)
            case ev.RequestFinished():
                self._change(event.request, status=event.reason, message=event.message, ended=entry.time)
                del self.active[event.request]
            case ev.RequestPreempted():
                self._change(event.request, status="preempted")
            case ev.ChainStored():
                self._chain(event, entry, colour)
            case ev.RequestReported():
                self._report(event)
            case ev.SlotsChanged():
                self.slots = event
            case ev.ServerCounted():
                self.counted, self._readings = event, (*self._readings_for(entry.time), (entry.time, event))
            case ev.Resized() if self.info:
                self.info = replace(self.info, **asdict(event))
                self.spec = spec_of(self.info)
            case ev.ServerLoad():
                self.load = event
            case ev.Incomplete():
                self.incomplete = event.reason
            case ev.CacheCleared():
                self.incomplete = None
            case ev.Loading():
                self.loading = event
            case ev.Ready():
                self.info, self.source, self.incomplete = event, source_of(event), None
                self.spec, self.slots = (
                    spec_of(event),
                    ev.SlotsChanged((None,) * (event.slots.count if event.slots else 0)),
                )
                self._lose_active()
            case ev.Failed():
                self.failure = self.failure or event.message
                self._lose_active()
            case ev.Snapshot():
                self._restore(event, entry.number)
        if isinstance(known := entry.annotation, MissReport):
            self._change(known.index, report=known, tokenized=known.prompt)
        elif known:
            self._change(known.index, tokenized=known)
        if isinstance(event, ev.RequestFinished) and event.reason == "refused":
            self._uncount(self.prompts[event.request])

    def _colour(self, event: ev.BlocksAllocated | ev.ChainStored) -> int:
        """A prompt that mostly hit has the colour of what it hit. Any other begins a prefix, with another colour."""
        prompt = self.prompts.get(event.request)
        if prompt and prompt.colour is not None:
            return prompt.colour
        if isinstance(event, ev.ChainStored):
            hit, queued, length = event.known, event.queued, len(event.known) + len(event.blocks)
        else:
            prompt = self.prompts[event.request]
            hit, queued, length = prompt.table, prompt.queued, prompt.num_tokens // self.spec.block_size
        if hit and 2 * len(hit) >= length:
            name = self._prefixes[colour := self.pool.blocks[hit[-1]].colour]
        else:
            # A prefix that comes back after its eviction gets its colour back, unless another has taken that.
            end = 4 * (len(hit) + 1) * (self.info.ids_per_block if self.info else 1)
            name = hash((queued.salt, queued.tokens[:end]) if queued else event.request)
            colour = min(self._prefixes, key=lambda colour: self._prefixes[colour] != name)
        self._prefixes = {other: known for other, known in self._prefixes.items() if other != colour} | {colour: name}
        if prompt:
            self._change(prompt.id, colour=colour)
        return colour

    def _change(self, request: int, **fields: Any) -> None:
        self._about_to_change(request)
        self.prompts[request] = replace(self.prompts[request], **fields)

    def _about_to_change(self, request: int) -> None:
        if self._undo is not None:
            self._undo.setdefault(request, self.prompts.get(request))

    def _queue(self, event: ev.RequestQueued) -> None:
        self._about_to_change(event.request)
        number = lost.number if (lost := self.prompts.get(event.request)) else self.num_prompts
        self.prompts[event.request] = PromptView(event, number, time=self.time)
        self.active[event.request] = None
        self.num_prompts = max(self.num_prompts, number + 1)
        self._kept_bytes += len(event.tokens)
        while not self.keeps_all and (len(self.prompts) > KEPT_PROMPTS or self._kept_bytes > 4 * KEPT_TOKENS):
            oldest = next((request for request in self.prompts if request not in self.active), None)
            if oldest is None:
                break
            self._about_to_change(oldest)
            self._kept_bytes -= len(self.prompts.pop(oldest).queued.tokens)

    def _admit(self, event: ev.RequestAdmitted, *, from_its_start: bool = True) -> None:
        self._change(event.request, status="prefill", table=(), call=event.call)
        prompt = self.prompts[event.request]
        if prompt.cached_tokens is not None:
            return
        assert self.info is not None
        could_hit = not self.source.requests or matchable_blocks(prompt.num_tokens, self.info.block_size) > 0
        missed = from_its_start and could_hit and not event.cached_tokens and not self.source.only_reports
        self._change(
            prompt.id,
            cached_tokens=event.cached_tokens,
            waited_ms=event.waited_ms,
            slot=event.choice.slot if event.choice else None,
            leading_miss=missed,
            occupancy=1 - self.pool.num_free / len(self.pool.blocks) if self.info.num_blocks else None,
        )
        self.leading_misses += missed
        self.prompt_tokens += prompt.num_tokens
        self.cached_tokens += event.cached_tokens

    def _uncount(self, prompt: PromptView) -> None:
        """A proxy predicts a request before it knows that the server will refuse it."""
        if prompt.cached_tokens is not None:
            self.leading_misses -= prompt.leading_miss
            self.prompt_tokens -= prompt.num_tokens
            self.cached_tokens -= prompt.cached_tokens
            self._change(prompt.id, report=None, cached_tokens=None, leading_miss=False, reported=None)

    def _chain(self, event: ev.ChainStored, entry: Entry, colour: int) -> None:
        if event.queued and self.info:
            self._queue(event.queued)
            admitted = ev.RequestAdmitted(event.request, (len(event.known) + event.loaded) * self.info.block_size, 0)
            self._admit(admitted, from_its_start=not event.fragment)
            del self.active[event.request]
        if prompt := self.prompts.get(event.request):
            table = prompt.table + event.known + ev.blocks_of(event)
            self._change(prompt.id, status="stop", table=table, held_at=entry.number, colour=colour)

    def _report(self, event: ev.RequestReported) -> None:
        self._change(event.request, reported=event, ttft_ms=event.ttft_ms)
        if event.cached_tokens is not None:
            prompt = self.prompts[event.request]
            tokens = max(event.prompt_tokens or prompt.num_tokens, event.cached_tokens)
            self.reported = copy.copy(self.reported)
            self.reported.add(Counts(prompt.num_tokens, prompt.cached_tokens or 0), Counts(tokens, event.cached_tokens))

    def _generate(self, token: ev.TokenGenerated) -> None:
        prompt = self.prompts[token.request]
        self._change(
            prompt.id,
            status="decoding",
            output_ids=(*prompt.output_ids, token.token_id),
            reply=prompt.reply + token.text,
            ttft_ms=token.elapsed_ms if prompt.ttft_ms is None else prompt.ttft_ms,
        )

    def _lose_active(self) -> None:
        for request in self.active:
            self._change(request, status="lost")
        self.active.clear()

    def _restore(self, snapshot: ev.Snapshot, number: int) -> None:
        self.info, self.restored_at, self.incomplete = snapshot.ready, number, None
        self.source, self.spec = source_of(snapshot.ready), spec_of(snapshot.ready)
        self._lose_active()
        for request in snapshot.requests:
            at = request.queued.request
            if at not in self.prompts:
                self._queue(request.queued)
            self.active[at] = None
            if request.admitted:
                self._admit(request.admitted)
            for token in request.output[len(self.prompts[at].output_ids) :]:
                self._generate(token)
            if request.blocks:
                status = "decoding" if request.output else "prefill"
            else:
                status = "preempted" if request.admitted else "queued"
            self._change(at, status=status, table=request.blocks, held_at=number)
