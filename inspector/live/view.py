"""Everything the dashboard knows of an engine, folded from its events alone."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from engine import events as ev
from inspector.analysis.first_token import is_hit
from inspector.live.blocks import BlockView
from inspector.live.leading_miss import FirstBlock, LeadingBlocks
from inspector.live.prompts import PromptView

# Older prompts and journal entries are forgotten; the totals still count them.
HISTORY = 5000
_RECENT = 100


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of the journal: an event, or a notice of our own."""

    number: int
    step: int
    event: ev.Event | str
    # For an eviction, the requests that last held those blocks.
    last_holders: tuple[int, ...] = ()


class CacheView:
    def __init__(self) -> None:
        self.loading = ev.Loading("Starting the engine")
        self.info: ev.Ready | None = None
        self.failure: str | None = None
        self.step = 0
        self.pool = BlockView()
        self.prompts: dict[int, PromptView] = {}
        self.active: dict[int, PromptView] = {}
        self.journal: deque[Entry] = deque(maxlen=HISTORY)
        self.num_prompts = self.leading_misses = self.prompt_tokens = self.cached_tokens = 0
        # The latest prompts' own hit rates and first-token times.
        self.recent_rates: deque[float] = deque(maxlen=_RECENT)
        self.hit_times: deque[float] = deque(maxlen=_RECENT)
        self.miss_times: deque[float] = deque(maxlen=_RECENT)
        self._leading = LeadingBlocks(1)

    def apply(self, batch: ev.Batch) -> None:
        self.step = max(self.step, batch.step)
        for event in batch.events:
            self._record(event)
            self.pool.apply(event, batch.time)
            self._apply(event)

    def notice(self, text: str) -> None:
        self._log(text)

    def resident(self, prompt: PromptView) -> dict[int, int]:
        """By position, the blocks that still hold this prompt's KV."""
        resident = {}
        for position, number in enumerate(prompt.table):
            block = self.pool.blocks[number]
            if prompt.id in block.holders or (block.content and block.content.key == prompt.keys.get(position)):
                resident[position] = number
        return resident

    def _log(self, event: ev.Event | str, last_holders: tuple[int, ...] = ()) -> None:
        number = self.journal[-1].number + 1 if self.journal else 0
        self.journal.append(Entry(number, self.step, event, last_holders))

    def _record(self, event: ev.Event) -> None:
        match event:
            case ev.BlocksEvicted(_, blocks):
                holders = {self.pool.blocks[block].last_holder for block in blocks}
                self._log(event, tuple(sorted(holder for holder in holders if holder is not None)))
            case ev.Snapshot():
                self._log("caught up from a snapshot; earlier events are missing")
            case ev.Loading() | ev.TokenGenerated() | ev.RequestAdmitted():
                pass
            case _:
                self._log(event)

    def _apply(self, event: ev.Event) -> None:
        match event:
            case ev.Loading():
                self.loading = event
            case ev.Ready():
                self._start(event)
            case ev.Failed(message):
                self.failure = self.failure or message
                self._lose_active()
            case ev.Snapshot():
                self._restore(event)
            case ev.CacheCleared():
                self._leading.cache_cleared()
            case ev.RequestQueued():
                self._queue(event)
            case ev.RequestAdmitted():
                self._admit(event)
            case ev.BlocksHit(request, blocks) | ev.BlocksAllocated(request, blocks):
                self._hold(self.prompts[request], blocks)
            case ev.BlocksStored(request, contents):
                self.prompts[request].keys.update((content.position, content.key) for content in contents)
                if contents[0].position == 0:
                    self._leading.cached(request, *self._front(self.prompts[request]))
            case ev.BlocksDiscarded(request, blocks) if self.prompts[request].table[0] in blocks:
                self._leading.discarded(*self._front(self.prompts[request]))
            case ev.RequestPreempted(request):
                self.prompts[request].status = "preempted"
            case ev.TokenGenerated():
                self._generate(event)
            case ev.RequestFinished(request, reason, message):
                prompt = self.active.pop(request)
                prompt.status, prompt.message = reason, message

    def _start(self, ready: ev.Ready) -> None:
        self.info = ready
        self.pool = BlockView(ready.num_blocks)
        self._leading = LeadingBlocks(ready.block_size)

    def _queue(self, event: ev.RequestQueued) -> None:
        prompt = PromptView(event.request, event.token_ids, event.salt, event.namespace)
        self.prompts[prompt.id] = self.active[prompt.id] = prompt
        self.num_prompts += 1
        if len(self.prompts) > HISTORY + len(self.active):
            del self.prompts[next(old.id for old in self.prompts.values() if not old.active)]

    def _admit(self, event: ev.RequestAdmitted) -> None:
        prompt = self.prompts[event.request]
        prompt.status, prompt.table = "prefill", []
        if prompt.cached_tokens is not None:
            return
        prompt.cached_tokens, prompt.waited_ms = event.cached_tokens, event.waited_ms
        prompt.leading_miss = self._leading.explain(*self._front(prompt), len(prompt.token_ids), event.cached_tokens)
        if event.cached_tokens:
            self._leading.cached(prompt.id, *self._front(prompt))
        self.leading_misses += prompt.leading_miss is not None
        self.prompt_tokens += len(prompt.token_ids)
        self.cached_tokens += event.cached_tokens
        self.recent_rates.append(event.cached_tokens / len(prompt.token_ids))

    def _front(self, prompt: PromptView) -> tuple[Hashable, FirstBlock]:
        """Its partition and first block, which a short prompt's reply completes."""
        assert self.info is not None
        size = self.info.block_size
        return (prompt.salt, prompt.namespace), (*prompt.token_ids[:size], *prompt.output_ids[:size])[:size]

    def _hold(self, prompt: PromptView, blocks: tuple[int, ...]) -> None:
        for number in blocks:
            if content := self.pool.blocks[number].content:
                prompt.keys[len(prompt.table)] = content.key
            prompt.table.append(number)

    def _generate(self, token: ev.TokenGenerated) -> None:
        prompt = self.prompts[token.request]
        if prompt.ttft_ms is None:
            hit = is_hit(prompt.cached_tokens or 0, len(prompt.token_ids))
            (self.hit_times if hit else self.miss_times).append(token.elapsed_ms)
        prompt.add_token(token)

    def _lose_active(self) -> None:
        for prompt in self.active.values():
            prompt.status = "lost"
        self.active.clear()

    def _restore(self, snapshot: ev.Snapshot) -> None:
        if self.info is None:
            self._start(snapshot.ready)
        self.pool = BlockView.from_snapshot(snapshot)
        self._lose_active()
        for request in snapshot.requests:
            if request.queued.request not in self.prompts:
                self._queue(request.queued)
            prompt = self.active[request.queued.request] = self.prompts[request.queued.request]
            if request.admitted:
                self._admit(request.admitted)
            self._hold(prompt, request.blocks)
            for token in request.output[len(prompt.output_ids) :]:
                self._generate(token)
            if request.blocks:
                prompt.status = "decoding" if request.output else "prefill"
            else:
                prompt.status = "preempted" if request.admitted else "queued"
