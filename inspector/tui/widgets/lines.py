"""The lines above and below the panels: their base class, the banner of warnings, and the history bar."""

from collections.abc import Iterable, Iterator

from rich.text import Text
from textual import events
from textual.strip import Strip
from textual.timer import Timer
from textual.widget import Widget

from inspector.runtime.wording import count, duration, visible
from inspector.sources.sender import Sender
from inspector.tui.cells import segments, wrap
from inspector.tui.palette import Palette, palette_of
from inspector.tui.state.dashboard import DashboardState

_MOST_LINES = 11
_WARNING_SECONDS = 8
_NOTE_WIDTH = 30


class Lines(Widget):
    """Repaints only when its text changes, and never asks for a new layout unless its height does."""

    def __init__(self, state: DashboardState, id: str) -> None:
        super().__init__(id=id)
        self.styles.height = 0
        self.state = state
        self._lines: list[Text] = []

    @property
    def palette(self) -> Palette:
        return palette_of(self.app)

    @property
    def width(self) -> int:
        """Known before the first layout, unlike its own size."""
        return max(self.screen.size.width - 2, 20)

    def lines(self, width: int) -> list[Text]:
        raise NotImplementedError

    def on_resize(self) -> None:
        self.sync()

    def sync(self) -> None:
        if not self.is_attached:
            # A timer has fired while its screen closes.
            return
        lines = self.lines(self.width)
        if lines != self._lines:
            if len(lines) != len(self._lines):
                self.styles.height = len(lines)
            self._lines = lines
            self.refresh()

    def render_line(self, y: int) -> Strip:
        text = self._lines[y] if y < len(self._lines) else Text()
        return Strip(segments(text, self.palette.base, self.size.width, self.app.console), self.size.width)


class Banner(Lines):
    """What is wrong with the picture or its source, and what to do next; or else the bundled run's caption."""

    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "banner")
        # An ordered set. Only the first is shown, so that a flood of warnings leaves room for the panels.
        self._warnings: dict[str, None] = {}
        self._expiry: Timer | None = None

    def warn(self, warnings: Iterable[str]) -> None:
        self._warnings |= dict.fromkeys(warnings)
        if self._warnings and not self._expiry:
            self._expiry = self.set_timer(_WARNING_SECONDS, self.next_warning)
        self.sync()

    def next_warning(self) -> None:
        if self._expiry:
            self._expiry.stop()
            self._expiry = None
            del self._warnings[next(iter(self._warnings))]
            self.warn(())

    def lines(self, width: int) -> list[Text]:
        return [line for text in self._texts() for line in wrap(text, width, self.app.console)][:_MOST_LINES]

    def _texts(self) -> Iterator[Text]:
        state, palette = self.state, self.palette
        if self.screen.size.width < 80 or self.screen.size.height < 24:
            yield Text("Make the terminal 80x24 or larger to see everything.", palette.computed)
        if failure := state.timeline.live.failure:
            back = "You can still step back with ←; " if state.timeline.live.num_prompts else ""
            yield Text(f"{visible(failure)} {back}q quits.", palette.miss)
        troubles = list(filter(None, (feed.trouble() for feed in state.monitor.feeds)))
        # The advice that follows is the same for each.
        firsts = [trouble.partition("\n")[0] for trouble in troubles]
        if len(firsts) > 3:
            firsts[2:] = [f"And {len(firsts) - 2} more sources."]
        for line in [*firsts, *dict.fromkeys(line for trouble in troubles for line in trouble.splitlines()[1:])]:
            yield Text(visible(line), palette.computed)
        if state.view.incomplete and state.mode != "fleet":
            can_replay = not state.source.requests and not state.monitor.is_recording
            way_out = " A server's replay socket fills such gaps: pass --replay." if can_replay else ""
            yield Text(f"Partial picture. {visible(state.view.incomplete)}{way_out}", palette.computed)
        if warning := next(iter(self._warnings), None):
            more = len(self._warnings) - 1
            key = f" (esc: {more} more)" if more else " (esc closes)"
            yield Text.assemble((visible(warning), palette.computed), (key, palette.muted))
        elif state.sender and state.sender.captions and state.mode in ("cache", "tree"):
            yield Text(self._caption(state.sender), palette.accent)

    def _caption(self, sender: Sender) -> str:
        """What the bundled run is playing at the moment on show, and at its end what to try."""
        # The user's own prompts are numbered after the bundled ones.
        view, bundled = self.state.view, len(sender.player.requests)
        newest = max((number for number in view.prompts if number < bundled), default=0)
        if newest == bundled - 1 and all(number >= bundled for number in view.active):
            return "Your turn: ← rewinds, d lists the fixes, a tries them, and i sends a prompt."
        return sender.captions[max(first for first in sender.captions if first <= newest)]


class Scrubber(Lines):
    """The history as a bar, with the moment on show."""

    @property
    def _length(self) -> int:
        return max(self.width - _NOTE_WIDTH, 10)

    def lines(self, width: int) -> list[Text]:
        state, palette, timeline = self.state, self.palette, self.state.timeline
        if state.source.calls and not state.time.past:
            return []
        total, passed = len(timeline.listed), timeline.num_listed_before(state.view.position)
        at = round(passed / total * (self._length - 1)) if total and state.time.past else self._length - 1
        if not state.time.past:
            span = timeline.live.time - timeline.entry(timeline.start).time if total else 0
            note, style = f"history: {count(total, 'event')}, {duration(span)}", palette.faint
        elif state.time.past.position < timeline.start:
            note, style = "older than the history", palette.computed
        else:
            back = timeline.live.time - (state.time.past.time or timeline.live.began or 0)
            note, style = f"{count(total - passed, 'event')} back, {duration(back)} ago", palette.computed
        past = "━" if state.time.past else "─"
        bar = Text.assemble((past * at + "●", style), ("╌" * (self._length - 1 - at), palette.faint))
        return [Text.assemble(bar, (note.rjust(width - self._length), style if state.time.past else palette.muted))]

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x <= self._length:
            self.capture_mouse()
            self._go(event)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self._go(event)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def _go(self, event: events.MouseEvent) -> None:
        timeline, share = self.state.timeline, max(event.x - self.gutter.left, 0) / (self._length - 1)
        self.state.step_to(timeline.step(0, round(share * len(timeline.listed))))
