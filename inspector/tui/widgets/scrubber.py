"""The history as a bar, with the moment on show."""

from rich.text import Text
from textual import events

from inspector.runtime.wording import count, duration
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.lines import Lines

_NOTE_WIDTH = 30


class Scrubber(Lines):
    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "timeline")

    @property
    def _length(self) -> int:
        return max(self.size.width - _NOTE_WIDTH, 10)

    def lines(self, width: int) -> list[Text]:
        state, palette, timeline = self.state, self.palette, self.state.watched.timeline
        total, shown = len(timeline.listed), timeline.shown(state.view.position)
        at = round(shown / total * (self._length - 1)) if total and state.time.past else self._length - 1
        if not state.time.past:
            span = timeline.live.time - timeline.entry(timeline.start).time if total else 0
            note, style = f"history: {count(total, 'event')}, {duration(span)}", palette.faint
        elif state.time.past.position < timeline.start:
            note, style = "older than the history", palette.computed
        else:
            back = timeline.live.time - (state.time.past.time or timeline.live.began or 0)
            note, style = f"{count(total - shown, 'event')} back, {duration(back)} ago", palette.computed
        bar = Text.assemble(
            ("━" * at if state.time.past else "─" * at, style),
            ("●", style),
            ("╌" * (self._length - 1 - at), palette.faint),
        )
        return [Text.assemble(bar, (note.rjust(width - self._length), style if state.time.past else palette.muted))]

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x <= self._length:
            self.capture_mouse()
            self._go(event.x - self.gutter.left)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._go(event.x - self.gutter.left)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def _go(self, x: int) -> None:
        timeline = self.state.watched.timeline
        self.state.selection.following = True
        self.state.travel(timeline.step(0, round(max(x, 0) / (self._length - 1) * len(timeline.listed))))
