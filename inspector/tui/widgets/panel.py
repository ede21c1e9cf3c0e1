"""The bases of the panels. They draw only the lines on screen."""

from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from inspector.tui.palette import Palette, palette_of
from inspector.tui.state import Board


class Panel(ScrollView, can_focus=True):
    # Lines at the top that do not scroll.
    PINNED: ClassVar[int] = 0

    def __init__(self, board: Board, id: str) -> None:
        super().__init__(id=id)
        self.board = board
        self.num_rows = 0

    @property
    def palette(self) -> Palette:
        return palette_of(self.app.current_theme)

    @property
    def line_width(self) -> int:
        return max(self.scrollable_content_region.width, 1)

    @property
    def page(self) -> int:
        return max(self.size.height - self.PINNED, 1)

    def measure(self) -> int:
        """Read the board, set the titles, and return the number of rows."""
        raise NotImplementedError

    def row(self, index: int) -> Text:
        """Row -1 is the pinned line."""
        raise NotImplementedError

    def placeholder(self) -> Text:
        """Shown when there are no rows."""
        return Text()

    def sync(self) -> None:
        self.num_rows = self.measure()
        self.virtual_size = Size(0, self.num_rows + self.PINNED)
        self.refresh()

    def on_resize(self) -> None:
        self.sync()

    def reveal(self, row: int) -> None:
        top = min(max(self.scroll_offset.y, row - self.page + 1), row)
        self.scroll_to(y=top, animate=False, immediate=True, force=True)

    def row_at(self, event: events.Click) -> tuple[int, int] | None:
        """The row and column under the mouse."""
        offset = event.get_content_offset(self)
        if offset is None or offset.y < self.PINNED:
            return None
        row = offset.y - self.PINNED + self.scroll_offset.y
        return (row, offset.x) if row < self.num_rows else None

    def render_line(self, y: int) -> Strip:
        width, text = self.line_width, Text()
        if not self.num_rows:
            lines = self.placeholder().wrap(self.app.console, max(width - 2, 1))
            text = Text(" ") + lines[y] if y < len(lines) else text
        elif y < self.PINNED:
            text = self.row(-1)
        elif (index := y - self.PINNED + self.scroll_offset.y) < self.num_rows:
            text = self.row(index)
        text = text.copy()
        text.truncate(width, overflow="ellipsis", pad=True)
        base = self.rich_style + (text.style if isinstance(text.style, Style) else None)
        return Strip(text.render(self.app.console)).apply_style(base)


class ListPanel(Panel):
    """A panel with a cursor. What the cursor is on is the board's to say, so that it follows the thing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home,g", "first", show=False),
        Binding("end,G", "last", show=False),
    ]

    def cursor(self) -> int | None:
        raise NotImplementedError

    def choose(self, row: int) -> None:
        raise NotImplementedError

    def go_to(self, row: int) -> None:
        if self.num_rows:
            row = min(max(row, 0), self.num_rows - 1)
            self.choose(row)
            self.reveal(row)

    def action_move(self, rows: int) -> None:
        cursor = self.cursor()
        self.go_to(self.scroll_offset.y if cursor is None else cursor + rows)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self.page)

    def action_first(self) -> None:
        self.go_to(0)

    def action_last(self) -> None:
        self.go_to(self.num_rows - 1)

    def on_click(self, event: events.Click) -> None:
        if at := self.row_at(event):
            self.go_to(at[0])
