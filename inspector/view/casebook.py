"""Gives each live prompt its case: the detectors of `analyze` for its text, and the events for the cache's part."""

import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile

from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import block_key, matchable_blocks, root_key
from inspector.analysis.cache_findings import ISOLATION, SHORT_PREFIX
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.diagnoser import LEAST_REPEATED, Diagnoser, Quote
from inspector.logs.request import Hashes, Request, Tokens
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.cache import KEPT_PROMPTS, KEPT_TOKENS, CacheView
from inspector.view.case import FIXED, Case, Departure, Reason

# A change in the text is a prompt's cause if it costs this share of it.
_LEAST_SHARE = 0.1
# Departed keys are remembered in two generations of this many.
_GENERATION = 200_000
# Prompts that others send come at their pace, so comparing them gets this share of the time, and a first burst.
_TIME_SHARE = 0.05
_BURST_SECONDS = 0.5
_MEMO_CHARS = 4_000_000

_EVICTED = Cause("eviction", "--num-blocks", "Its prefix was evicted", "Give the cache more blocks.")
_CLEARED = Cause("eviction", "the cache", "The cache was cleared", "Its prompt is not at fault.")
_UNCACHED = Cause(
    "diverged",
    "the cache",
    "Its prefix was sent before, but was not cached",
    "That request may have been refused, cancelled or still waiting, or had a salt that the events do not show. "
    "Or its eviction is no longer on record.",
)


class Casebook:
    def __init__(self, quote: Quote, read: Callable[[TokenizedRequest], TokenizedRequest]) -> None:
        """`read` gives its text, if it can, to a prompt that we did not send."""
        self._diagnoser = Diagnoser(quote, _MEMO_CHARS)
        self._read = read
        self._sent: dict[int, TokenizedRequest] = {}
        self._departed: tuple[dict[bytes, Departure], dict[bytes, Departure]] = ({}, {})
        # The id and the length of each prompt that the diagnoser remembers.
        self._remembered: deque[tuple[int, int]] = deque()
        self._remembered_ids = 0
        # False where nobody waits for the result, as with a recording.
        self.hurried = True
        self._allowance, self._allowed_at = _BURST_SECONDS, time.monotonic()

    def expect(self, prompt: TokenizedRequest) -> None:
        self._sent[prompt.index] = prompt

    def annotate(self, event: ev.Event, number: int, view: CacheView) -> Case | None:
        """`view` is as it was just before the event."""
        match event:
            case ev.RequestQueued() if view.info:
                return self._open(event, view.info)
            case ev.RequestAdmitted() if view.info:
                prompt = view.prompts[event.request]
                if prompt.case and prompt.cached_tokens is None:
                    return self._judged(prompt.case, prompt.queued, event.cached_tokens, view.info)
            case ev.ChainStored() if view.info:
                case = self._open(event.queued, view.info) if event.queued and not event.fragment else None
                if case and event.queued:
                    case = self._judged(case, event.queued, len(event.known) * view.info.block_size, view.info)
                self._arrive(event.blocks)
                return case
            case ev.BlocksEvicted():
                self._depart((view.pool.blocks[at].content for at in event.blocks), Departure(number, event.request))
            case ev.CacheCleared():
                self._depart((block.content for block in view.pool.blocks), Departure(number, None))
            case ev.BlocksStored():
                self._arrive(event.blocks)
            case ev.Snapshot() | ev.Ready():
                self._departed = ({}, {})
        return None

    def _arrive(self, contents: Iterable[ev.CachedBlock]) -> None:
        for generation in filter(None, self._departed):
            for content in contents:
                generation.pop(content.key, None)

    def _judged(self, case: Case, queued: ev.RequestQueued, cached: int, info: ev.Ready) -> Case:
        found = self._reasons(case, queued, cached, info)
        return replace(case, reasons=tuple(sorted(found, key=lambda reason: -reason.tokens)))

    def _depart(self, contents: Iterable[ev.CachedBlock | None], departure: Departure) -> None:
        if len(self._departed[0]) > _GENERATION:
            self._departed = ({}, self._departed[0])
        self._departed[0].update((content.key, departure) for content in contents if content)

    def _open(self, event: ev.RequestQueued, info: ev.Ready) -> Case | None:
        prompt = self._sent.pop(event.request, None)
        if not event.num_tokens or (self._remembered and event.request <= self._remembered[-1][0]):
            return Case(prompt) if prompt else None
        if prompt:
            return self._diagnose(prompt)
        started = time.monotonic()
        self._allowance = min(self._allowance + (started - self._allowed_at) * _TIME_SHARE, _BURST_SECONDS)
        self._allowed_at = started
        ids = event.token_ids
        given = Tokens(ids) if info.tokens_per_id == 1 else Hashes(tuple(ids), event.num_tokens)
        request = Request(given, index=event.request, salt=event.salt, adapter=event.namespace)
        prompt = TokenizedRequest(request, (ids,), event.num_tokens, array("I"), info.model, info.tokens_per_id)
        if self.hurried and self._allowance <= 0:
            return Case(prompt)
        case = self._diagnose(self._read(prompt))
        self._allowance -= time.monotonic() - started
        return case

    def _diagnose(self, prompt: TokenizedRequest) -> Case:
        self._remember(prompt)
        diagnosis = self._diagnoser.observe(prompt)
        if prompt.request.place.file == FIXED:
            # It differs from the unfixed prompts by its fix, which is no fault.
            diagnosis = replace(diagnosis, relative=None, causes=())
        earlier = diagnosis.nearest if diagnosis.relative is None else diagnosis.relative
        return Case(prompt, diagnosis, None if earlier is None else self._diagnoser.prompt(earlier))

    def _remember(self, prompt: TokenizedRequest) -> None:
        """Forgetting walks all that is known, so it is done in large steps."""
        kept = self._remembered
        kept.append((prompt.index, len(prompt.ids)))
        self._remembered_ids += len(prompt.ids)
        if len(kept) > 1.25 * KEPT_PROMPTS or self._remembered_ids > 1.25 * KEPT_TOKENS:
            while len(kept) > 1 and (len(kept) > KEPT_PROMPTS or self._remembered_ids > KEPT_TOKENS):
                self._remembered_ids -= kept.popleft()[1]
            self._diagnoser.forget(kept[0][0])

    def _reasons(self, case: Case, queued: ev.RequestQueued, cached: int, info: ev.Ready) -> Iterator[Reason]:
        size, diagnosis = info.block_size, case.diagnosis
        most = matchable_blocks(queued.num_tokens, size)
        # A stored chain is only the whole blocks of its prompt. One block alone may be the last, computed again.
        most += info.inferred and cached < most * size
        missed = islice(keys_of(queued, info), cached // size, most) if any(self._departed) else ()
        new, old = self._departed
        gone = Counter(filter(None, takewhile(bool, (new.get(key) or old.get(key) for key in missed))))
        departures = tuple((departure, blocks * size) for departure, blocks in gone.most_common())
        nearest = diagnosis.nearest if diagnosis else None
        if departures:
            tokens, cleared = gone.total() * size, departures[0][0].request is None
            yield Reason(_CLEARED if cleared else _EVICTED, tokens, None, departures, "cleared" if cleared else None)
            cached += tokens
        if diagnosis is None:
            return
        if nearest is not None and (tokens := min(diagnosis.shared_tokens // size, most) * size - cached) > 0:
            if self._salt_of(nearest, queued.salt) != queued.salt:
                yield Reason(ISOLATION, tokens, nearest)
            elif not departures:
                yield Reason(_UNCACHED, tokens, nearest, live_kind="uncached")
        if LEAST_REPEATED <= diagnosis.shared_tokens < size:
            yield Reason(SHORT_PREFIX, diagnosis.shared_tokens, nearest)
        for cause, tokens in diagnosis.causes:
            if tokens >= _LEAST_SHARE * queued.num_tokens:
                yield Reason(cause, tokens, diagnosis.relative)

    def _salt_of(self, index: int, default: str | None) -> str | None:
        forgotten = index < self._remembered[0][0]
        return default if forgotten else self._diagnoser.prompt(index).request.salt or None


def keys_of(queued: ev.RequestQueued, info: ev.Ready) -> Iterator[bytes]:
    """The keys that the engine gives this prompt's blocks, each hashed only when it is asked for."""
    key, step = root_key(info.model, queued.namespace, queued.salt), 4 * (info.block_size // info.tokens_per_id)
    for end in range(step, len(queued.tokens) + 1, step):
        yield (key := block_key(key, queued.tokens[end - step : end]))
