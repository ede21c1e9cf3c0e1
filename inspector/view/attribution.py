"""Feeds the observer from a cache's events."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from engine import events as ev
from engine.cache.groups import Name
from engine.cache.keys import block_key, root_key, unpack
from inspector.analysis.observer import Observer
from inspector.diagnosis.miss_report import Eviction, MissReport
from inspector.logs.request import Tokens
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged
from inspector.prompts.prices import Counts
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
        if allowed:
            self._seconds -= time.monotonic() - now


class EventAttribution:
    def __init__(
        self,
        make_observer: Callable[[ev.Ready | None], Observer],
        with_text: Callable[[TokenizedRequest], TokenizedRequest],
    ) -> None:
        """`with_text` decodes, if it can, a prompt that we did not send."""
        # Others' prompts come at their pace. This share keeps a key's repaint under 50 ms at 50,000 events a second.
        self.budget: TimeBudget | None = TimeBudget(0.05, 0.5)
        # How often a report was made or gained its reply, and whether any has blamed a prompt's text or the cache.
        self.changes, self.blames_text, self.blames_cache = 0, False, False
        # Whether any request has the server's counts and its other fields, which may explain a miss.
        self.has_fields = False
        self._make_observer, self._with_text = make_observer, with_text
        self._observer = make_observer(None)
        # By request, the tokens that it had when it was preempted.
        self._preempted: dict[int, int] = {}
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
                names = _names((blocks[at].content for at in event.blocks), view)
                self._observer.changed(BlocksChanged(names, Eviction(view.evictor(event), number)))
            case ev.BlocksStored() if view.spec.is_hybrid:
                self._observer.changed(BlocksChanged(_names(event.blocks, view), None))
            case ev.RequestQueued():
                return self._expected.get(event.request)
            case ev.RequestAdmitted() if view.info and view.prompts[event.request].cached_tokens is None:
                return self._admitted(view.prompts[event.request].queued, event, view.info)
            case ev.RequestReported():
                return self._reported(event, view.prompts[event.request].report)
            case ev.RequestPreempted():
                self._preempted[event.request] = event.computed_tokens
            case ev.RequestAdmitted() if (
                report := view.prompts[event.request].report
            ) and event.request in self._preempted:
                again = report.recomputed_tokens + max(self._preempted.pop(event.request) - event.cached_tokens, 0)
                self.changes += 1
                return replace(report, preemptions=report.preemptions + 1, recomputed_tokens=again)
            case ev.RequestFinished():
                self._preempted.pop(event.request, None)
                return self._finished(view.prompts[event.request])
            case ev.ChainStored() if view.info and view.info.is_tier:
                return None
            case ev.ChainStored() if not event.queued and event.request in view.prompts and view.spec.block_size == 1:
                return self._replied(view.prompts[event.request].report, event)
            case ev.ChainStored() if view.info and event.queued and not event.fragment:
                # A chain has only its prompt's whole blocks, so all of them could have hit. But one new block alone
                # may be the last of a repeated prompt, which is always computed again.
                known = len(event.known) + event.loaded
                matchable = len(event.known) + len(event.blocks) if len(event.blocks) > 1 else known
                admitted = ev.RequestAdmitted(event.request, known * view.info.block_size, 0)
                return self._admitted(event.queued, admitted, view.info, matchable)
            case ev.CacheCleared():
                names = _names((block.content for block in blocks), view)
                self._observer.changed(BlocksChanged(names, Eviction(None, number, cleared=True)))
            case ev.Ready():
                self._observer = self._make_observer(event)
            case ev.Snapshot() if event.ready != view.info:
                self._observer = self._make_observer(event.ready)
            case ev.Snapshot():
                self._observer.forget_evictions()
        return None

    def _admitted(
        self, queued: ev.RequestQueued, event: ev.RequestAdmitted, info: ev.Ready, most: int | None = None
    ) -> MissReport | None:
        def attribute(prompt: TokenizedRequest, compare: bool = True) -> MissReport:
            counts, call = Counts(prompt.num_tokens, event.cached_tokens), event.call
            if call:
                counts = Counts(call.prompt_tokens, event.cached_tokens, call.written, call.written_long)
            keys = keys_of(queued, info)
            admitted = Admitted(KeyedRequest(prompt), counts, keys=keys, matchable=most, choice=event.choice, call=call)
            admitted = replace(admitted, offload_tokens=event.offload_tokens)
            report = self._observer.admitted(admitted, compare=compare)
            self.changes, self.blames_text = self.changes + 1, self.blames_text or bool(report.diagnosis.losses)
            self.blames_cache |= bool(report.cache_losses)
            self.has_fields |= bool(prompt.request.other_fields)
            return report

        if prompt := self._expected.get(queued.request):
            return attribute(prompt)
        if event.call:
            # A damaged recording has lost the request, and a call's events do not have its blocks.
            return None
        prompt = TokenizedRequest.of_event(queued, info)
        if self.budget is None:
            return attribute(self._with_text(prompt))
        with self.budget.spending() as allowed:
            return attribute(self._with_text(prompt) if allowed else prompt, allowed)

    def _reported(self, event: ev.RequestReported, report: MissReport | None) -> MissReport | None:
        """The request gains the server's counts, whether or not we have its text."""
        prompt = self._expected.get(event.request) or (report and report.prompt)
        if not prompt:
            return None
        counts = {"reported_cached_tokens": event.cached_tokens, "reported_prompt_tokens": event.prompt_tokens}
        prompt = replace(prompt, request=replace(prompt.request, **counts))
        if event.request in self._expected:
            self.expect(prompt)
        if prompt.request.other_fields:
            self.changes, self.has_fields = self.changes + 1, True
        return report and replace(report, prompt=prompt)

    def _replied(self, report: MissReport | None, event: ev.ChainStored) -> MissReport | None:
        """With blocks of one token, the whole reply is stored at once, and the next turn hits all of it."""
        if report is None:
            return None
        ids = unpack(b"".join(block.tokens for block in event.blocks))
        # A logged reply ends with a token that gets no KV.
        request = replace(report.request, output=Tokens(ids + ids[-1:]))
        self._observer.finished(prompt := replace(report.prompt, request=request, output_ids=ids))
        self.changes += 1
        return replace(report, prompt=prompt)

    def _finished(self, ended: PromptView) -> Annotation:
        prompt = self._expected.pop(ended.id, None)
        if prompt is None or ended.report is None:
            return prompt
        self._observer.finished(prompt)
        self.changes += 1
        return replace(ended.report, prompt=prompt)


def _names(contents: Iterable[ev.CachedBlock | None], view: CacheView) -> list[Name]:
    if view.spec.is_hybrid and view.source.requests:
        return [(content.group, content.key) for content in contents if content]
    return [content.key for content in contents if content]


def keys_of(queued: ev.RequestQueued, info: ev.Ready) -> Iterator[bytes]:
    """The keys that the cache gives this prompt's blocks, each hashed only when it is asked for."""
    key, step = root_key(info.model, queued.namespace, queued.salt), 4 * info.ids_per_block
    for end in range(step, len(queued.tokens) + 1, step):
        yield (key := block_key(key, queued.tokens[end - step : end]))
