"""The cached blocks that nobody holds, least recently used first."""

from collections.abc import Sequence

from rich.text import Text

from inspector.runtime.wording import duration, visible
from inspector.tui.widgets.block_map import GLYPHS
from inspector.tui.widgets.panel import ListPanel

_ROOMY = 30


class EvictionOrder(ListPanel):
    # The blocks on show.
    window: Sequence[int] = ()
    shown_top = 0

    def measure(self) -> int:
        idle, free = self.state.view.pool.num_idle, self.state.view.pool.num_free
        if not self.state.source.eviction_order:
            self.label(
                "Eviction order (estimate)", "by when last " + ("used" if self.state.source.requests else "stored")
            )
        else:
            self.label(
                "Eviction order (1 is next)",
                f"once {free:,} free {'is' if free == 1 else 'are'} used up" if free and idle else "",
            )
        return idle

    def settle(self) -> None:
        super().settle()
        self.scroll_top(self.top)
        self.shown_top = self.top
        self.window = self.state.view.pool.eviction_order(self.top, self.top + self.page) if self.num_rows else ()

    def cursor(self) -> int | None:
        return None if self.state.selection.block is None else self.state.selection.place_in_line

    def choose(self, row: int) -> None:
        # What the reader sees, even if the live order has moved on since.
        shown = self.window[row - self.shown_top :][:1] if row >= self.shown_top else ()
        for block in shown or self.state.view.pool.eviction_order(row, row + 1):
            self.state.select_block(block)

    def placeholder(self) -> Text:
        return Text("A cached block waits here once no running prompt uses it.", self.palette.muted)

    def row(self, index: int) -> Text:
        state, palette, number = self.state, self.palette, self.window[index - self.top]
        block = state.view.pool.blocks[number]
        assert block.content is not None
        digits = len(str(len(state.view.pool.blocks) - 1))
        idle = "?" if block.idle_since is None else duration(state.now - block.idle_since)
        roomy, spec = self.line_width >= _ROOMY, state.view.spec
        selected, lit = number == state.selection.block, number in state.selection.lit
        text = Text.assemble(
            ("▸" if selected else "■" if lit else " ", palette.cached),
            (f"{index + 1:>{len(str(self.top + self.page))}} ", palette.muted),
            (f"b{number:<{digits}} ", palette.cached),
            (f"{GLYPHS[spec.groups[block.content.group].keeps]} " * spec.is_hybrid, palette.cached),
            ("idle " * roomy, palette.muted),
            (f"{idle:>4} ", palette.muted),
            visible(state.watched.text(block.content.token_ids[: self.line_width])),
            style=palette.cursor if selected else palette.lit if lit else "",
        )
        return (
            Text(text.plain, palette.edge) if state.scope and not (selected or state.scope.has_block(block)) else text
        )
