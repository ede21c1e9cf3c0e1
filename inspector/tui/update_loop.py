"""The loop that feeds a dashboard screen. It folds events, advances background tasks, and decides when to redraw."""

import asyncio
import gc
import sys
import time
from typing import TYPE_CHECKING

from engine.errors import TemplateLimitError
from inspector.runtime.background import Sliced, may_work
from inspector.tui.state.dashboard import DashboardState

if TYPE_CHECKING:
    from inspector.tui.screens.dashboard import Dashboard

# Some of Textual's garbage has cycles. With a full history, finding it takes a quarter of a second.
_FULL_GC_SECONDS = 120.0
# Work is done in slices this long, so that a key never waits for more than one.
_SLICE_SECONDS = 0.001
_IDLE_SECONDS = 0.05
# After a key, work stops for this many naps, so that the key's repaint comes first. A nap lasts longer while the key
# is being worked on, so the stop is as long as a slow machine needs.
_KEY_NAPS, _NAP_SECONDS = 10, 0.004
# Keys that never stop, as when one is held down, leave this much time for events between two stops.
_BETWEEN_KEYS_SECONDS = 0.02
# Events are drawn this often, so a burst costs one repaint; and less often while they come faster than a person reads.
_DRAW_SECONDS = 0.1
_FLOODED_DRAW_SECONDS = 0.4
_FLOOD_EVENTS = 100


def tune_interpreter() -> None:
    """Keeps the interpreter's pauses from delaying a key's repaint. Call this once the modules are loaded."""
    # A full collection would otherwise walk every object that they have made.
    gc.freeze()
    gc.set_threshold(20_000, 10, 1_000_000)
    # The threads that read keys and write frames get the interpreter only if it is held this long without a break,
    # and folding lets go of it for a moment at each poll of a socket.
    sys.setswitchinterval(0.0002)


class UpdateLoop:
    def __init__(self, state: DashboardState, screen: "Dashboard") -> None:
        self._state, self._screen = state, screen
        self._drawn_events, self._drawn_at = 0, 0.0
        # Whether the panels have changed since the last redraw for another reason than a new event.
        self._stale = False

    @property
    def seconds_since_draw(self) -> float:
        return time.monotonic() - self._drawn_at

    def mark_drawn(self) -> None:
        """The screen calls this on every redraw, as keys cause them too."""
        self._drawn_events, self._drawn_at, self._stale = self._num_events(), time.monotonic(), False

    async def run(self) -> None:
        collected_at, works_until = time.monotonic(), 0.0
        while True:
            if not may_work.is_set() and time.monotonic() > works_until:
                for _ in range(_KEY_NAPS):
                    await asyncio.sleep(_NAP_SECONDS)
                works_until = time.monotonic() + _BETWEEN_KEYS_SECONDS
                may_work.set()
            if self._screen not in self._screen.app.screen_stack or not self._screen.app.is_running:
                # A screen that is closing has no panels to draw, and must not take the next screen's events.
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            try:
                busy = self.work()
            except TemplateLimitError as error:
                self._screen.app.exit(error)
                return
            if time.monotonic() - collected_at > _FULL_GC_SECONDS:
                gc.collect()
                collected_at = time.monotonic()
            elif busy:
                # Folding frees as many objects as it makes, so Python's trigger would let young objects pile up.
                gc.collect(1)
            flooded = self._num_events() - self._drawn_events > _FLOOD_EVENTS
            is_due = self.seconds_since_draw >= (_FLOODED_DRAW_SECONDS if flooded else _DRAW_SECONDS)
            if is_due and (may_work.is_set() or time.monotonic() < works_until):
                self.draw()
            await asyncio.sleep(0 if busy else _IDLE_SECONDS)

    def work(self) -> bool:
        """One slice of folding, sending and background tasks. Returns whether more is waiting."""
        state, busy, deadline = self._state, True, time.monotonic() + _SLICE_SECONDS
        was_loading = state.monitor.is_loading
        while busy and time.monotonic() < deadline:
            busy = state.monitor.pump()
        self._stale |= was_loading != state.monitor.is_loading
        for task in state.background:
            self._stale |= task.advance(max(deadline, time.monotonic() + _SLICE_SECONDS / 2))
        return busy or any(task.busy for task in state.background if isinstance(task, Sliced))

    def draw(self) -> None:
        state = self._state
        self._screen.before_draw()
        if state.time.past and state.time.playing:
            state.time.play_on(min(self.seconds_since_draw, _DRAW_SECONDS * 2))
            self._stale = True
        if self._stale or self._num_events() != self._drawn_events:
            # New events leave a paused picture as it is, but the fleet view is always live.
            self._screen.show_changes(panels=self._stale or not state.time.past or state.mode == "fleet")

    def _num_events(self) -> int:
        return sum(watched.timeline.end for watched in self._state.monitor.caches)
