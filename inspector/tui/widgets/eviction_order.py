"""The cached blocks that nobody holds, least recently used first."""

import time
from collections.abc import Sequence

from rich.text import Text

from inspector.tui.widgets.panel import ListPanel
from inspector.wording import duration, visible

_ROOMY = 44


class EvictionOrder(ListPanel):
    order: Sequence[int] = ()

    revealed: int | None = None

    def sync(self) -> None:
        super().sync()
        if self.board.block != self.revealed and (row := self.cursor()) is not None:
            self.reveal(row)
        self.revealed = self.board.block

    def measure(self) -> int:
        pool = self.board.view.pool
        self.order = list(pool.idle)
        self.border_title = "Eviction order (next first)"
        self.border_subtitle = f"after {len(pool.empty):,} free" if pool.empty and self.order else ""
        return len(self.order)

    def cursor(self) -> int | None:
        block = self.board.block
        return self.order.index(block) if block is not None and block in self.board.view.pool.idle else None

    def choose(self, row: int) -> None:
        self.board.select_block(self.order[row])

    def placeholder(self) -> Text:
        return Text("A cached block waits here once no request holds it.", self.palette.muted)

    def row(self, index: int) -> Text:
        board, palette = self.board, self.palette
        number = self.order[index]
        block = board.view.pool.blocks[number]
        assert block.content is not None
        digits = len(str(len(board.view.pool.blocks)))
        idle = "?" if block.idle_since is None else duration(time.time() - block.idle_since)
        roomy = self.line_width >= _ROOMY
        selected, lit = number == board.block, number in board.lit
        return Text.assemble(
            ("▸" if selected else "■" if lit else " ", palette.cached),
            (f"{index + 1:>{digits}} ", palette.muted),
            (f"b{number:<{digits}} ", palette.cached),
            (f"{block.content.key.hex()[:4]} idle " if roomy else "", palette.faint),
            (f"{idle:>4} ", palette.muted),
            visible(board.tokenizer.decode(block.content.token_ids[: self.line_width])),
            style=palette.cursor if selected else palette.lit if lit else "",
        )
