"""What the cache holds: the map of its blocks and their eviction order, or llama-server's slots."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from engine import events as ev
from engine.cache.groups import Keeps
from inspector.analysis.sizes import memory_text
from inspector.runtime.wording import count, duration, visible
from inspector.tui.legend import fitted
from inspector.tui.palette import Palette
from inspector.tui.widgets.panel import ListPanel, Panel
from inspector.view.blocks import FREE, HELD, REUSED

_BOLD, _REVERSE, _UNDERLINE = Style(bold=True), Style(reverse=True), Style(underline=True)
_ZOOM = 4
# For a cached block, by what its group keeps.
GLYPHS = {Keeps.ALL: "▪", Keeps.WINDOW: "▫", Keeps.STATE: "◆"}
_WORDS = {Keeps.ALL: "full", Keeps.WINDOW: "window", Keeps.STATE: "state"}
_ROOMY = 30
_BAR = 24


class BlockMap(Panel):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "walk(-1, 0)"),
        Binding("right,l", "walk(1, 0)"),
        Binding("up,k", "walk(0, -1)"),
        Binding("down,j", "walk(0, 1)"),
        Binding("home,g", "select(0)"),
        Binding("end,G", "select(-1)"),
    ]

    # A cell's width, the cells in a row, and the blocks in a cell.
    cell = 2
    columns = 1
    scale = 1
    # How many steps closer than the scale at which the whole pool fits.
    closer = 0
    revealed: tuple[int | None, int] = (None, 1)
    # The cells that are lit, that a search found, and that the event on show names.
    marks: tuple[set[int], set[int], set[int]] = (set(), set(), set())

    def zoom(self, by: int) -> None:
        if by > 0 or self.scale > 1:
            self.closer = max(self.closer - by, 0)
            self.sync()

    def measure(self) -> int:
        state, count = self.state, len(self.state.view.pool.blocks)
        tallest = self.page if self.is_full_screen else max((self.screen.size.height - 13) * 2 // 5, 3)
        width = self.line_width
        # The widest cells with which the whole pool fits in the map's share of the screen.
        self.cell = next((cell for cell in (3, 2) if -(-count // max(width // cell, 1)) <= tallest), 1)
        self.columns = max(width // self.cell, 1)
        # A round number of columns makes a block's number easy to read off.
        if self.columns > 8 and count <= self.columns // 8 * 8 * tallest:
            self.columns = self.columns // 8 * 8
        self.scale = max(-(-count // (self.columns * tallest)) // _ZOOM**self.closer, 1)
        rows = -(-count // (self.columns * self.scale))
        self.fit(min(max(rows, 3), tallest))
        found = state.prompts.search.blocks if state.prompts.search else []
        lit, matching, touched = (
            {block // self.scale for block in blocks} for blocks in (state.selection.lit, found, state.time.touched)
        )
        self.marks = (lit, matching, touched)
        self.marked = (
            lit
            | matching
            | touched
            | ({state.selection.block // self.scale} if state.selection.block is not None else set())
        )
        self.pool, self.glyphs = state.view.pool, [GLYPHS[group.keeps] for group in state.view.spec.groups]
        if self.scale > 1:
            kinds = [
                "# in use" * state.source.refcounts,
                "░ cached",
                "█ hit" if state.source.requests else "█ built on",
            ]
        elif state.view.spec.is_hybrid:
            kinds = [
                f"{GLYPHS[keeps]} {_WORDS[keeps]}" for keeps in dict.fromkeys(g.keeps for g in state.view.spec.groups)
            ]
        else:
            kinds = ["▪ cached"]
        event = state.time.event.event if state.time.event else None
        emptied = any(state.view.pool.states[block] == FREE for block in state.time.touched)
        legend = (
            f"? {len(found):,} found" + "…" * state.prompts.searching.busy if state.prompts.search else "",
            ("× evicted" if isinstance(event, ev.BlocksEvicted) else "× emptied") * emptied,
            *kinds,
            f"■ in #{state.selection.prompt_id}" * bool(lit and not state.selection.preview),
            "· free" * state.source.refcounts,
            f"dim: not {state.scope.title}" if state.scope else "",
        )
        kind = "digit = refcount" if state.source.refcounts else "refcounts unknown"
        self.label(
            f"Blocks ({f'{self.scale:,} to a cell' if self.scale > 1 else kind})", fitted(width, *legend) * bool(count)
        )
        return rows

    def settle(self) -> None:
        # Scroll to the selected block, or else to the selected prompt's last one, when that changes.
        state = self.state
        target = (
            next(reversed(state.selection.resident.values()), None)
            if state.selection.block is None
            else state.selection.block
        )
        if target is not None and (target, self.scale) != self.revealed:
            self.reveal(target // (self.columns * self.scale))
        self.revealed = (target, self.scale)

    def placeholder(self) -> Text:
        return Text("The pool shows here once there is one.", self.palette.muted)

    def row(self, index: int) -> list[Segment]:
        first, cells, palette = index * self.columns, -(-len(self.state.view.pool.blocks) // self.scale), self.palette
        look, shape = self._block if self.scale == 1 else self._stretch, ("{}", " {}", " {} ")[self.cell - 1].format
        if self.state.scope:
            look = partial(self._in_scope, look)
        looks = [
            self._marked(cell, *look(cell, palette)) if cell in self.marked else look(cell, palette)
            for cell in range(first, min(first + self.columns, cells))
        ]
        runs = (list(run) for _, run in groupby(looks, key=lambda look: id(look[1])))
        return [Segment("".join([shape(glyph) for glyph, _ in run]), run[0][1]) for run in runs]

    def _in_scope(
        self, look: Callable[[int, Palette], tuple[str, Style]], cell: int, palette: Palette
    ) -> tuple[str, Style]:
        """A few of a cell's blocks stand for it, as a prompt takes its blocks in a row."""
        (glyph, style), scope = look(cell, palette), self.state.scope
        some = self.pool.blocks[cell * self.scale : (cell + 1) * self.scale : self.scale // 3 + 1]
        return glyph, style if scope and any(map(scope.has_block, some)) else palette.edge

    def _marked(self, cell: int, glyph: str, style: Style) -> tuple[str, Style]:
        (lit, found, touched), state, palette = self.marks, self.state, self.palette
        if cell in touched and glyph == "·":
            glyph, style = "×", palette.miss
        elif cell in found:
            glyph, style = "?", palette.accent + _BOLD
        elif cell in lit and not glyph.isdigit():
            glyph = "■"
        if state.selection.block is not None and cell == state.selection.block // self.scale:
            return glyph, style + _REVERSE
        if cell in lit:
            style += palette.lit + _UNDERLINE if glyph.isdigit() else palette.lit
        return glyph, style

    def _block(self, number: int, palette: Palette) -> tuple[str, Style]:
        block = self.pool.blocks[number]
        if refcount := len(block.holders):
            return str(refcount) if refcount < 10 else "+", palette.hit + _BOLD if refcount > 1 else palette.computed
        return (self.glyphs[block.content.group], palette.cached) if block.content else ("·", palette.faint)

    def _stretch(self, cell: int, palette: Palette) -> tuple[str, Style]:
        states = self.pool.states[cell * self.scale : (cell + 1) * self.scale]
        if HELD in states:
            return "#", palette.computed
        if reused := states.count(REUSED):
            return "▒▓█"[min(3 * reused // len(states), 2)], palette.hit
        return ("·", palette.faint) if states.count(FREE) == len(states) else ("░", palette.cached)

    def action_walk(self, across: int, down: int) -> None:
        block = self.state.selection.block
        moved = (across + down * self.columns) * self.scale
        self._select(self.state.selection.resident.get(0, 0) if block is None else block + moved)

    def action_select(self, block: int) -> None:
        self._select(block % max(len(self.state.view.pool.blocks), 1))

    def on_click(self, event: events.Click) -> None:
        if (at := self.row_at(event)) and at[1] // self.cell < self.columns:
            self._select((at[0] * self.columns + at[1] // self.cell) * self.scale)

    def _select(self, block: int) -> None:
        if 0 <= block < len(self.state.view.pool.blocks):
            self.state.select_block(block)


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


class Slots(Panel):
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

    def placeholder(self) -> Text:
        return Text("The slots show here once there are any.", self.palette.muted)

    def row(self, index: int) -> Text:
        (name, held), palette = self.held[index], self.palette
        if held is None:
            return Text.assemble((f" {name:<8}", palette.muted), ("empty", palette.faint))
        selected, width = held.request == self.state.selection.prompt_id, max(min(self.line_width - 25, _BAR), 1)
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
