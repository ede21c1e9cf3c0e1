"""A panel's frame: its title, its subtitle, and a scroll thumb in its right edge."""

from itertools import groupby

from msgspec import Struct
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from inspector.tui.cells import shortened
from inspector.tui.legend import GLYPH_STYLES
from inspector.tui.palette import Palette

# Corners, margins and one cell of a title.
LEAST_WIDTH = 7


class PanelFrame(Struct, frozen=True):
    width: int
    palette: Palette
    focused: bool

    @property
    def style(self) -> Style:
        return self.palette.base + (self.palette.cached if self.focused else self.palette.edge)

    def top(self, title: str) -> list[Segment]:
        # Without colour, the focus still shows.
        words = self._fitted(title)
        style = (self.style if self.focused else self.palette.base) + Style(bold=True, underline=self.focused)
        rest = "─" * max(self.width - 5 - cell_len(words), 0)
        return [Segment("╭─ ", self.style), Segment(words, style), Segment(f" {rest}╮", self.style)]

    def bottom(self, subtitle: str) -> list[Segment]:
        words = f" {self._fitted(subtitle)} " if subtitle else ""
        rest = "─" * max(self.width - 3 - cell_len(words), 0)
        legend = (
            Segment("".join(run), self.palette.base + getattr(self.palette, style))
            for style, run in groupby(words, lambda glyph: GLYPH_STYLES.get(glyph, "muted"))
        )
        return [Segment(f"╰{rest}", self.style), *legend, Segment("─╯", self.style)]

    def around(self, content: list[Segment], *, thumb: bool) -> list[Segment]:
        edge = Segment("│", self.style)
        return [edge, *content, Segment("┃", self.palette.base + self.palette.muted) if thumb else edge]

    def _fitted(self, words: str) -> str:
        return shortened(words, max(self.width - 6, 1))


def thumb(top: int, page: int, rows: int, height: int) -> range:
    """The lines of the right edge that the scroll thumb covers. Empty if every row is on show."""
    if rows <= page:
        return range(0)
    length = max(height * page // rows, 1)
    start = round(top / (rows - page) * (height - length))
    return range(start, start + length)
