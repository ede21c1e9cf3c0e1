"""What the cache holds, as lists: its idle blocks in their eviction order, or llama-server's slots."""

from collections.abc import Sequence

from rich.text import Text
from textual import events

from engine import events as ev
from inspector.analysis.sizes import memory_text
from inspector.runtime.wording import count, duration, visible
from inspector.tui.legend import CACHED_GLYPHS
from inspector.tui.widgets.panel import ListPanel, Panel

_ROOMY_WIDTH = 44
_SLOT_BAR_WIDTH = 24


class EvictionOrder(ListPanel):
    """The cached blocks that nobody holds, least recently used first."""

    PLACEHOLDER = "A cached block waits here once no running prompt uses it."
    # The blocks on show.
    window: Sequence[int] = ()
    window_top = 0

    def measure(self) -> int:
        idle, free = self.state.view.pool.num_idle, self.state.view.pool.num_free
        source = self.state.source
        if source.eviction_order:
            when = f"once {free:,} free {'is' if free == 1 else 'are'} used up" if free and idle else ""
            self.label("Eviction order (1 is next)", when)
        else:
            self.label("Eviction order (estimate)", "by when last used" if source.requests else "by when last stored")
        return idle

    def settle(self) -> None:
        if self.cursor() is None and self._revealed[0] is not None:
            # It had scrolled to a block that is no longer selected.
            self.top = 0
        super().settle()
        self.scroll_top(self.top)
        self.window_top = self.top
        self.window = self.state.view.pool.eviction_order(self.top, self.top + self.page) if self.num_rows else ()

    def cursor(self) -> int | None:
        return None if self.state.selection.block is None else self.state.selection.place_in_line

    def choose(self, row: int) -> None:
        # What the reader sees, even if the live order has moved on since.
        drawn = self.window[row - self.window_top :][:1] if row >= self.window_top else ()
        for block in drawn or self.state.view.pool.eviction_order(row, row + 1):
            self.state.select_block(block)

    def row(self, index: int) -> Text:
        state, palette, number = self.state, self.palette, self.window[index - self.top]
        block = state.view.pool.blocks[number]
        assert block.content is not None
        digits = len(str(len(state.view.pool.blocks) - 1))
        idle = "?" if block.idle_since is None else duration(state.now - block.idle_since)
        roomy, spec = self.line_width >= _ROOMY_WIDTH, state.view.spec
        selected, lit = number == state.selection.block, number in state.selection.lit
        text = self.marked_row(
            (f"{index + 1:>{len(str(self.top + self.page))}} ", palette.muted),
            (f"b{number:<{digits}} ", palette.prefixes[block.colour].ink),
            (f"{CACHED_GLYPHS[spec.groups[block.content.group].keeps]} " if spec.is_hybrid else "", palette.cached),
            (f"idle {idle:>4} " if roomy else f"{idle:>4} ", palette.muted),
            visible(state.watched.words(block.content.token_ids[: self.line_width])),
            selected=selected,
            lit=lit,
        )
        is_dimmed = state.scope and not (selected or state.scope.has_block(block))
        return Text(text.plain, palette.edge) if is_dimmed else text


class SlotsPanel(Panel):
    """llama-server's slots, and the sequences in its RAM cache. It takes the place of the block map."""

    PLACEHOLDER = "The slots show here once there are any."
    # For each row, its name and what it holds.
    held: tuple[tuple[str, ev.HeldTokens | None], ...] = ()
    longest = 1

    def measure(self) -> int:
        view = self.state.view
        rules, now = view.spec.slots, view.slots
        self.held = (
            *((f"slot {number}", tokens) for number, tokens in enumerate(now.slots)),
            *(("RAM", tokens) for tokens in now.saved),
        )
        self.longest = max((tokens.tokens for _, tokens in self.held if tokens), default=1) or 1
        if rules is None or rules.ram_mib == 0:
            self.label("Slots (no RAM cache)", "▒ running ■ idle")
        else:
            size = f", {memory_text(now.saved_bytes)}" if view.spec.block_bytes and now.saved else ""
            self.label("Slots, then RAM (oldest first)", f"{count(now.num_saved, 'sequence')} saved{size}")
        return len(self.held)

    def row(self, index: int) -> Text:
        (name, held), palette = self.held[index], self.palette
        if held is None:
            return Text.assemble((f" {name:<8}", palette.muted), ("empty", palette.faint))
        selected, width = (
            held.request == self.state.selection.prompt_id,
            max(min(self.line_width - 25, _SLOT_BAR_WIDTH), 1),
        )
        bar = ("▒" if held.running else "■") * max(round(held.tokens / self.longest * width), 1)
        return Text.assemble(
            ("▸" if selected else " ", palette.cached),
            (f"{name:<8}", palette.muted),
            (f"{bar:<{width}}", palette.computed if held.running else palette.cached),
            f" {held.tokens:>7,} ",
            (f"#{held.request}", palette.accent),
            style=palette.lit if selected else "",
        )

    def on_click(self, event: events.Click) -> None:
        if (at := self.row_at(event)) and (held := self.held[at[0]][1]) and held.request in self.state.view.prompts:
            self.state.select_prompt(held.request)
