"""Feeds the miss attributor from a cache's events."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import block_key, root_key
from inspector.diagnosis.attributor import MissAttributor
from inspector.diagnosis.miss_report import Eviction, MissReport
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.cache import Annotation, CacheView
from inspector.view.prompts import PromptView


class TimeBudget:
    """Holds some work to a share of the time, after a first burst."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._burst = share, burst_seconds
        self._seconds, self._counted_at = burst_seconds, time.monotonic()

    @contextmanager
    def spending(self) -> Iterator[bool]:
        """Gives whether there is any time left. If so, the time within it is charged."""
        now = time.monotonic()
        self._seconds, self._counted_at = min(self._seconds + (now - self._counted_at) * self._share, self._burst), now
        yield (allowed := self._seconds > 0)
        self._seconds -= (time.monotonic() - now) * allowed


class EventAttribution:
    def __init__(
        self,
        make_attributor: Callable[[int], MissAttributor],
        with_text: Callable[[TokenizedRequest], TokenizedRequest],
    ) -> None:
        """`make_attributor` takes the block size. `with_text` decodes, if it can, a prompt that we did not send."""
        # Others' prompts come at their pace. This share keeps a key's repaint under 50 ms at 50,000 events a second.
        self.budget: TimeBudget | None = TimeBudget(0.05, 0.5)
        # How often a report was made or gained its reply, and whether any has blamed a prompt's text.
        self.changes, self.blames_text = 0, False
        self._make_attributor, self._with_text = make_attributor, with_text
        self._attributor = make_attributor(1)
        self._expected: dict[int, TokenizedRequest] = {}

    def expect(self, prompt: TokenizedRequest) -> None:
        """A request whose events are to come. Before it ends, it may be given again with its reply."""
        self._expected[prompt.index] = prompt

    def expected(self, request: int) -> TokenizedRequest | None:
        return self._expected.get(request)

    def annotate(self, event: ev.Event, number: int, view: CacheView) -> Annotation:
        """`view` is as it was just before the event."""
        blocks = view.pool.blocks
        match event:
            case ev.BlocksEvicted():
                keys = (content.key for at in event.blocks if (content := blocks[at].content))
                self._attributor.evicted(keys, Eviction(view.evictor(event), number))
            case ev.RequestQueued():
                return self._expected.get(event.request)
            case ev.RequestAdmitted() if view.info and view.prompts[event.request].cached_tokens is None:
                return self._admitted(view.prompts[event.request].queued, event.cached_tokens, view.info)
            case ev.RequestFinished():
                return self._finished(view.prompts[event.request])
            case ev.ChainStored() if view.info and event.queued and not event.fragment:
                # A chain has only its prompt's whole blocks, so all of them could have hit. But one new block alone
                # may be the last of a repeated prompt, which is always computed again.
                known = len(event.known)
                matchable = known + len(event.blocks) * (len(event.blocks) > 1)
                return self._admitted(event.queued, known * view.info.block_size, view.info, matchable)
            case ev.CacheCleared():
                keys = (block.content.key for block in blocks if block.content)
                self._attributor.evicted(keys, Eviction(None, number, cleared=True))
            case ev.Ready():
                self._attributor = self._make_attributor(event.block_size)
            case ev.Snapshot() if event.ready != view.info:
                self._attributor = self._make_attributor(event.ready.block_size)
            case ev.Snapshot():
                self._attributor.forget_evictions()
        return None

    def _admitted(self, queued: ev.RequestQueued, cached: int, info: ev.Ready, most: int | None = None) -> MissReport:
        def attribute(prompt: TokenizedRequest, compare: bool = True) -> MissReport:
            report = self._attributor.admitted(prompt, keys_of(queued, info), cached, matchable=most, compare=compare)
            self.changes, self.blames_text = self.changes + 1, self.blames_text or bool(report.diagnosis.losses)
            return report

        if prompt := self._expected.get(queued.request):
            return attribute(prompt)
        prompt = TokenizedRequest.of_event(queued, info)
        if self.budget is None:
            return attribute(self._with_text(prompt))
        with self.budget.spending() as allowed:
            return attribute(self._with_text(prompt) if allowed else prompt, allowed)

    def _finished(self, ended: PromptView) -> MissReport | None:
        prompt = self._expected.pop(ended.id, None)
        if prompt is None or ended.report is None:
            return None
        self._attributor.finished(prompt)
        self.changes += 1
        return replace(ended.report, prompt=prompt)


def keys_of(queued: ev.RequestQueued, info: ev.Ready) -> Iterator[bytes]:
    """The keys that the cache gives this prompt's blocks, each hashed only when it is asked for."""
    key, step = root_key(info.model, queued.namespace, queued.salt), 4 * info.ids_per_block
    for end in range(step, len(queued.tokens) + 1, step):
        yield (key := block_key(key, queued.tokens[end - step : end]))
