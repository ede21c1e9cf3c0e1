"""Every cache on show, and the feeds that bring their events. All that is folded passes through here."""

import time
from typing import Protocol

from engine import events as ev
from inspector.config.settings import Settings
from inspector.diagnosis.memory import FOR_A_STREAM, Memory
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import parse_prices
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.recorder import Answer, Recordable, Recorder, StartOver
from inspector.view.timeline import HISTORY_WEIGHT
from inspector.view.validation import is_valid_event
from inspector.view.watched_cache import CacheId, StreamStats, WatchedCache

# Many caches share one history's worth of memory, down to this much each.
_LEAST_HISTORY = 100_000


class Feed(Protocol):
    def pump(self) -> bool:
        """Do one small piece of work. Returns whether there was any, as more may then be waiting."""

    def trouble(self) -> str | None:
        """What is wrong right now, and what to do about it."""


class Monitor:
    def __init__(
        self, encoder: Encoder, *, decodes: bool, memory: Memory = FOR_A_STREAM, settings: Settings | None = None
    ) -> None:
        """Of `settings`, it takes what decides the prices."""
        self.encoder = encoder
        self.decodes = decodes
        self.memory = memory
        self.settings = settings or Settings()
        if self.settings.prices is not None:
            parse_prices(self.settings.prices)
        self.feeds: list[Feed] = []
        self.streams: list[StreamStats] = []
        self.caches: list[WatchedCache] = []
        self.recorder: Recorder | None = None
        # Whether it plays a recording, which is kept whole; and whether prompts are compared with no time budget.
        self.is_recording = self.compares_all = False
        # Whether part of that recording is still unread.
        self.is_loading = False
        self._warnings: list[str] = []

    def open(self, name: str, kind: str = "") -> WatchedCache:
        """The main cache of a new stream."""
        self.streams.append(StreamStats(name, kind))
        return self.cache(self.streams[-1], CacheId())

    def cache(self, stats: StreamStats, cache_id: CacheId) -> WatchedCache:
        found = next((known for known in self.caches if known.stats is stats and known.id == cache_id), None)
        if found is None:
            self.caches.append(
                found := WatchedCache(stats, cache_id, self.encoder, self.memory, self.settings, decodes=self.decodes)
            )
            if self.is_recording or self.compares_all:
                found.attribution.budget, found.timeline.live.keeps_all = None, self.is_recording
            bound = None if self.is_recording else max(HISTORY_WEIGHT // len(self.caches), _LEAST_HISTORY)
            for watched in self.caches:
                watched.timeline.bound = bound
        return found

    @property
    def replicas(self) -> list[WatchedCache]:
        """The main cache of each stream and rank, without its other tiers and groups."""
        return [watched for watched in self.caches if watched.id.is_replica]

    def read_with(self, encoder: Encoder) -> None:
        self.encoder, self.decodes = encoder, True
        for watched in self.caches:
            watched.plain_encoder, watched.decodes = encoder, True

    def pump(self) -> bool:
        return any([feed.pump() for feed in self.feeds])  # noqa: C419 (each gets its turn)

    def add(self, watched: WatchedCache, batch: ev.Batch, *, trusted: bool = False) -> None:
        if not batch.events:
            return
        whole = watched.timeline.add(batch, None if trusted else is_valid_event)
        watched.clock_offset = batch.time - time.time()
        if not whole:
            watched.stats.malformed += 1
        self._record(watched, batch)
        if not whole:
            self.tell(watched, ev.Incomplete("Some events did not fit what had come before, and were skipped."))

    def tell(self, watched: WatchedCache, *events: ev.Event) -> None:
        """Events of our own making."""
        self.add(watched, ev.Batch(time.time() + watched.clock_offset, 0, events), trusted=True)

    def expect(self, watched: WatchedCache, prompt: TokenizedRequest) -> None:
        """The text of a prompt whose events are to come."""
        watched.attribution.expect(prompt)
        self._record(watched, prompt)

    def answer(self, watched: WatchedCache, prompt: TokenizedRequest) -> None:
        """An expected prompt again, now with its reply."""
        watched.attribution.expect(prompt)
        self._record(watched, Answer(prompt))

    def start_over(self, watched: WatchedCache) -> None:
        """Its requests will come again, on another cache."""
        bound, budget, keeps_all = watched.timeline.bound, watched.attribution.budget, watched.timeline.live.keeps_all
        watched.start_over()
        watched.timeline.bound, watched.attribution.budget, watched.timeline.live.keeps_all = bound, budget, keeps_all
        self._record(watched, StartOver())

    def notice(self, watched: WatchedCache, text: str) -> None:
        watched.timeline.notice(text)
        self._record(watched, text)

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def close(self) -> None:
        # A last record for each cache, with its stream's final counts.
        for watched in self.caches:
            self._record(watched, None)
        if self.recorder:
            self.recorder.close()

    def _record(self, watched: WatchedCache, what: Recordable) -> None:
        if self.recorder is None:
            return
        try:
            self.recorder.write(watched, next(n for n, t in enumerate(self.streams) if t is watched.stats), what)
        except OSError as error:
            self.warn(f"The recording stopped: cannot write {self.recorder.name}: {error.strerror}.")
            self.recorder.close()
            self.recorder = None
