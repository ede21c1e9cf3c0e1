"""The bases of the panels. They draw only the lines on screen, and pass on only those that changed.

They scroll and frame themselves. A ScrollView lays the whole screen out again whenever its length changes, and its
border costs more than its text; with rows arriving all the time, a key then waited 80 ms for its repaint.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import ClassVar

from msgspec import Struct
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from inspector.tui.cells import segments, shortened
from inspector.tui.legend import GLYPH_STYLES, LIT
from inspector.tui.palette import Palette, palette_of
from inspector.tui.state.dashboard import DashboardState

# Corners, margins and one cell of a title.
_LEAST_WIDTH = 7
_WHEEL_ROWS = 2


class _Frame(Struct, frozen=True):
    """A panel's border, with its title, its subtitle, and a scroll thumb in its right edge."""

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


def _thumb(top: int, page: int, rows: int, height: int) -> range:
    """The lines of the right edge that the scroll thumb covers. Empty if every row is on show."""
    if rows <= page:
        return range(0)
    length = max(height * page // rows, 1)
    start = round(top / (rows - page) * (height - length))
    return range(start, start + length)


class _UncachedStrip(Strip):
    __slots__ = ()

    def divide(self, cuts: Iterable[int]) -> Sequence[Strip]:
        """Strip would cache itself here, and that cycle would keep each line until a full collection."""
        cuts = list(cuts)
        return [self] if cuts == [self.cell_length] else super().divide(cuts)


class Panel(Widget, can_focus=True):
    # Lines at the top that do not scroll.
    PINNED: ClassVar[int] = 0
    PLACEHOLDER: ClassVar[str] = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home,g", "first"),
        Binding("end,G", "last"),
    ]

    def __init__(self, state: DashboardState, id: str) -> None:
        super().__init__(id=id)
        self.state = state
        self.num_rows = 0
        # For a panel that makes all its rows in `measure`. The others override `row`.
        self.lines: Sequence[Text] = ()
        # The first row on show, and the room inside the frame.
        self.top = 0
        self.line_width = self.page = 1
        self.title = self.subtitle = ""
        self.palette: Palette
        self._drawn: list[list[Segment]] = []
        # The width of every drawn line. None where the panel is too narrow for its frame.
        self._width: int | None = None
        self._strips: dict[int, Strip] = {}
        self._height = ""
        # What it was last drawn for.
        self._drawn_size, self._drawn_focused = Size(), False

    def measure(self) -> int:
        """Read the state, set the titles, and return the number of rows."""
        raise NotImplementedError

    def row(self, index: int) -> Text | list[Segment]:
        """Negative indexes are the pinned lines."""
        return self.lines[index]

    def placeholder(self) -> Text | str:
        """Shown when there are no rows. A plain string is drawn muted."""
        return self.PLACEHOLDER

    def marked_row(self, *parts: Text | str | tuple[str, Style], selected: bool, lit: bool = False) -> Text:
        """A row whose first cell and background show if it is selected, or belongs to the selected prompt."""
        palette = self.palette
        if selected:
            return Text.assemble(("▸", palette.cached), *parts, style=palette.cursor)
        return Text.assemble(LIT if lit else " ", *parts, style=palette.lit if lit else "")

    def settle(self) -> None:
        """Scroll to where the reader should be, now that the rows are counted."""

    def label(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle

    @property
    def is_full_screen(self) -> bool:
        return self.state.full_screen == self.id

    def fit(self, rows: int) -> None:
        """Take the height for this many rows."""
        height = "1fr" if self.is_full_screen else str(rows + self.PINNED + 2)
        if height != self._height:
            self.styles.height = self._height = height

    def sync(self) -> None:
        # A panel that is shown again has no size until the next layout, which will most likely give it its last one.
        width, height = self._drawn_size = self.size or self._drawn_size
        self._drawn_focused = self.screen.focused is self
        self.palette = palette_of(self.app)
        self.line_width, self.page = max(width - 2, 1), max(height - 2 - self.PINNED, 1)
        self.num_rows = self.measure()
        self.settle()
        self.scroll_top(self.top)
        self._width = width if width >= _LEAST_WIDTH else None
        frame = _Frame(width, self.palette, self._drawn_focused)
        thumb = _thumb(self.top, self.page, self.num_rows, height - 2)
        contents = map(self._segments, self._visible_rows(height - 2))
        rows = (frame.around(content, thumb=y in thumb) for y, content in enumerate(contents))
        before, self._drawn = self._drawn, [frame.top(self.title), *rows, frame.bottom(self.subtitle)]
        changed = [y for y, line in enumerate(self._drawn) if y >= len(before) or line != before[y]]
        self._strips = {y: strip for y, strip in self._strips.items() if y not in changed and y < height}
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        # Not at the Resize event, which comes only after a frame has been painted at the new size.
        self.on_resize()
        # Our colours need no translating, so the only filter that matters is the one that takes them away.
        filters = self.get_line_filters() if self.app.no_color else ()
        for y in crop.line_range:
            if y not in self._strips:
                strip: Strip = _UncachedStrip(self._drawn[y], self._width) if y < len(self._drawn) else Strip(())
                for line_filter in filters:
                    strip = strip.apply_filter(line_filter, self.styles.background)
                self._strips[y] = strip
        strips = [self._strips[y] for y in crop.line_range]
        if crop.x == 0 and all(strip.cell_length == crop.right for strip in strips):
            return strips
        return [strip.crop_extend(crop.x, crop.right, self.rich_style) for strip in strips]

    def _visible_rows(self, count: int) -> list[Text | list[Segment]]:
        if self.num_rows:
            indexes = [*range(-self.PINNED, 0), *range(self.top, min(self.top + self.page, self.num_rows))]
            rows = [self.row(index) for index in indexes]
        else:
            words = self.placeholder()
            text = Text(words, self.palette.muted) if isinstance(words, str) else words
            rows = [Text(" ") + line for line in text.wrap(self.app.console, max(self.line_width - 2, 1))]
        return (rows + [[]] * count)[: max(count, 0)]

    def _segments(self, row: Text | list[Segment]) -> list[Segment]:
        base = self.palette.base
        if isinstance(row, Text):
            return segments(row, base, self.line_width, self.app.console)
        # Segments must fit.
        rest = " " * (self.line_width - Segment.get_line_length(row))
        return [Segment(text, base + style) for text, style, _ in (*row, Segment(rest)) if text]

    def scroll_top(self, row: int) -> None:
        self.top = max(min(row, self.num_rows - self.page), 0)

    def reveal(self, row: int) -> None:
        self.scroll_top(min(max(self.top, row - self.page + 1), row))

    def scroll_by_user(self, row: int) -> None:
        self.scroll_top(row)
        self.sync()

    def row_at(self, event: events.Click) -> tuple[int, int] | None:
        """The row and column under the mouse."""
        x, y = event.x - 1, event.y - 1 - self.PINNED
        inside = 0 <= x < self.line_width and 0 <= y < self.page and self.top + y < self.num_rows
        return (self.top + y, x) if inside else None

    def action_move(self, rows: int) -> None:
        self.scroll_by_user(self.top + rows)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self.page)

    def action_first(self) -> None:
        self.scroll_by_user(0)

    def action_last(self) -> None:
        self.scroll_by_user(self.num_rows)

    def on_resize(self) -> None:
        if self.size != self._drawn_size:
            self.sync()

    def watch_has_focus(self, _has_focus: bool) -> None:
        if self.is_mounted and self.display and self._drawn_focused != (self.screen.focused is self):
            self.sync()

    def on_mouse_scroll_down(self) -> None:
        self.scroll_by_user(self.top + _WHEEL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.scroll_by_user(self.top - _WHEEL_ROWS)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x > self.line_width:
            self.capture_mouse()
            self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        if self.app.mouse_captured is self:
            share = (event.y - 1) / max(self.page + self.PINNED - 1, 1)
            self.scroll_by_user(round(share * (self.num_rows - self.page)))

    def on_mouse_up(self) -> None:
        self.release_mouse()


class ListPanel(Panel):
    """A panel with a cursor. The state holds what is selected, so the cursor stays on it when rows move."""

    _revealed: tuple[int | None, int] = (None, 0)

    def cursor(self) -> int | None:
        raise NotImplementedError

    def settle(self) -> None:
        # Scroll only when the selection moves, so that the list holds still under a reader.
        at = (self.cursor(), self.page)
        if at[0] is not None and at != self._revealed:
            self.reveal(at[0])
        self._revealed = at

    def choose(self, row: int) -> None:
        raise NotImplementedError

    def go_to(self, row: int) -> None:
        if self.num_rows:
            row = min(max(row, 0), self.num_rows - 1)
            self.reveal(row)
            self.choose(row)

    def action_move(self, rows: int) -> None:
        cursor = self.cursor()
        self.go_to(self.top if cursor is None else cursor + rows)

    def action_first(self) -> None:
        self.go_to(0)

    def action_last(self) -> None:
        self.go_to(self.num_rows - 1)

    def on_click(self, event: events.Click) -> None:
        if at := self.row_at(event):
            self.go_to(at[0])
