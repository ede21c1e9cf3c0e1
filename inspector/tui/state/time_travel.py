"""The moment on show: the live view, or one from the history."""

from engine import events as ev
from inspector.view.cache import CacheView, Entry
from inspector.view.timeline import Timeline


class TimeTravel:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        # The moment on show while paused. The timeline's live view keeps moving.
        self.past: CacheView | None = None
        # Whether that moment moves on by itself, at the pace that the events came.
        self.playing = False
        # In a lesson, how far the learner may see.
        self.horizon: int | None = None
        # While paused: the last event on show.
        self.event: Entry | None = None

    @property
    def view(self) -> CacheView:
        return self.past or self.timeline.live

    def update(self) -> None:
        self.event = self.timeline.last_listed(self.past.position) if self.past else None

    def go_to(self, position: int) -> None:
        """Pause at a position, or at the nearest one that is still on record."""
        position = position if self.horizon is None else min(position, self.horizon)
        self.past, self.playing = self.timeline.at(position, self.past), False

    def go_to_end(self) -> None:
        self.past = None
        if self.horizon is not None:
            self.go_to(self.horizon)

    def play_on(self, seconds: float) -> None:
        """Moves the paused moment on by `seconds`, and by at least one event, so that long waits are skipped."""
        timeline = self.timeline
        if self.past and self.playing:
            position = timeline.played_on(max(self.past.position, timeline.start), seconds)
            if self.horizon is not None:
                self.past = timeline.at(min(position, self.horizon), self.past)
            else:
                self.past = timeline.at(position, self.past) if position < timeline.end else None

    def later_eviction(self, block: int) -> Entry | None:
        """The later eviction or clear that removes what this block holds now, if that is on record."""
        known = self.past and self.past.position >= self.timeline.start and self.past.pool.blocks[block].content
        entry = self.timeline.next_eviction(block, self.view.position) if known else None
        return None if entry is None or isinstance(entry.event, ev.Snapshot) else entry
