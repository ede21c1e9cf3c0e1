"""Every block of the pool, in block order, with its refcount."""

from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from inspector.tui.widgets.panel import Panel


class BlockMap(Panel):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "move(-1, 0)", show=False),
        Binding("right,l", "move(1, 0)", show=False),
        Binding("up,k", "move(0, -1)", show=False),
        Binding("down,j", "move(0, 1)", show=False),
        Binding("home,g", "select(0)", show=False),
        Binding("end,G", "select(-1)", show=False),
    ]

    cell = 2
    columns = 1
    revealed: int | None = None

    def sync(self) -> None:
        super().sync()
        # Scroll to the selected block, or else to the selected prompt's last one, when that changes.
        board = self.board
        target = next(reversed(board.resident.values()), None) if board.block is None else board.block
        if target is not None and target != self.revealed:
            self.reveal(target // self.columns)
        self.revealed = target

    def measure(self) -> int:
        count = len(self.board.view.pool.blocks)
        self.border_title = "Blocks (refcount)"
        self.border_subtitle = "n held ▪ cached · free" if count else ""
        # The widest cells with which the whole pool fits in the map's share of the screen.
        tallest = max((self.screen.size.height - 13) * 2 // 5, 3)
        width = max(self.size.width - 1, 1)
        for self.cell in (3, 2, 1):
            self.columns = max(width // self.cell, 1)
            # A round number of columns makes a block's number easy to read off.
            if self.columns > 8 and -(-count // (self.columns // 8 * 8)) <= tallest:
                self.columns = self.columns // 8 * 8
            if (rows := -(-count // self.columns)) <= tallest:
                break
        self.styles.height = min(max(rows, 3), tallest) + 2
        return rows

    def row(self, index: int) -> Text:
        text = Text()
        start = index * self.columns
        for number in range(start, min(start + self.columns, len(self.board.view.pool.blocks))):
            glyph, style = self._look(number)
            text.append(glyph.rjust(min(self.cell, 2)).ljust(self.cell), style)
        return text

    def _look(self, number: int) -> tuple[str, Style]:
        palette, block, lit = self.palette, self.board.view.pool.blocks[number], number in self.board.lit
        if refcount := len(block.holders):
            glyph = str(refcount) if refcount < 10 else "+"
            style = (palette.hit if refcount > 1 else palette.computed) + Style(bold=refcount > 1, underline=lit)
        elif block.content:
            glyph, style = "■" if lit else "▪", palette.cached
        else:
            glyph, style = "·", palette.faint
        if number == self.board.block:
            return glyph, style + Style(reverse=True)
        return glyph, style + palette.lit if lit else style

    def action_move(self, across: int, down: int) -> None:
        block = self.board.block
        target = self.board.resident.get(0, 0) if block is None else block + across + down * self.columns
        self._select(target)

    def action_select(self, block: int) -> None:
        self._select(block % max(len(self.board.view.pool.blocks), 1))

    def on_click(self, event: events.Click) -> None:
        if (at := self.row_at(event)) and at[1] // self.cell < self.columns:
            self._select(at[0] * self.columns + at[1] // self.cell)

    def _select(self, block: int) -> None:
        if 0 <= block < len(self.board.view.pool.blocks):
            self.board.select_block(block)
