"""The base of the bars above and below the panels."""

from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from inspector.tui.cells import segments
from inspector.tui.palette import Palette, palette_of
from inspector.tui.state.dashboard import DashboardState


class Lines(Widget):
    """Repaints only when its text changes, and never asks for a new layout unless its height does."""

    def __init__(self, state: DashboardState, id: str) -> None:
        super().__init__(id=id)
        self.state = state
        self._lines: list[Text] = []

    @property
    def palette(self) -> Palette:
        return palette_of(self.app.current_theme)

    def lines(self, width: int) -> list[Text]:
        raise NotImplementedError

    def on_resize(self) -> None:
        self.sync()

    def sync(self) -> None:
        lines = self.lines(max(self.screen.size.width - 2, 20))
        if lines != self._lines:
            if len(lines) != len(self._lines):
                self.styles.height = len(lines)
            self._lines = lines
            self.refresh()

    def render_line(self, y: int) -> Strip:
        text = self._lines[y] if y < len(self._lines) else Text()
        return Strip(segments(text, self.palette.base, self.size.width, self.app.console), self.size.width)
