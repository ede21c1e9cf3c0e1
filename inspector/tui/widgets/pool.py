"""What the cache holds: the map of its blocks and their eviction order, or llama-server's slots."""

from collections.abc import Iterable, Iterator, Sequence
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
from inspector.tui.palette import BOLD, Palette
from inspector.tui.state.scope import Scope
from inspector.tui.widgets.panel import ListPanel, Panel
from inspector.view.blocks import FREE, HELD, REUSED

_REVERSE, _UNDERLINE = Style(reverse=True), Style(underline=True)
_ZOOM = 4
# For a cached block, by what its group keeps.
_GLYPHS = {Keeps.ALL: "▪", Keeps.WINDOW: "▫", Keeps.STATE: "◆"}
_WORDS = {Keeps.ALL: "full", Keeps.WINDOW: "window", Keeps.STATE: "state"}
_ROOMY_WIDTH = 30
_SLOT_BAR_WIDTH = 24


class BlockMap(Panel):
    """Every block, in block order, with its refcount; or zoomed out, several blocks to a cell."""

    PLACEHOLDER = "The pool shows here once there is one."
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

    def zoom(self, by: int) -> None:
        if by > 0 or self.scale > 1:
            self.closer = max(self.closer - by, 0)
            self.sync()

    def measure(self) -> int:
        state, num_blocks = self.state, len(self.state.view.pool.blocks)
        tallest = self.page if self.is_full_screen else max((self.screen.size.height - 13) * 2 // 5, 3)
        width = self.line_width
        # The widest cells with which the whole pool fits in the map's share of the screen.
        self.cell = next((cell for cell in (3, 2) if -(-num_blocks // max(width // cell, 1)) <= tallest), 1)
        self.columns = max(width // self.cell, 1)
        # A round number of columns makes a block's number easy to read off.
        if self.columns > 8 and num_blocks <= self.columns // 8 * 8 * tallest:
            self.columns = self.columns // 8 * 8
        self.scale = max(-(-num_blocks // (self.columns * tallest)) // _ZOOM**self.closer, 1)
        rows = -(-num_blocks // (self.columns * self.scale))
        self.fit(min(max(rows, 3), tallest))
        found = state.prompts.search.blocks if state.prompts.search else []
        selected = [] if state.selection.block is None else [state.selection.block]
        # The cells of the selected prompt, of a search's matches, and of the event on show.
        self.lit, self.found, self.touched = map(self._cells, (state.selection.lit, found, state.time.touched))
        self.marked = self.lit | self.found | self.touched | self._cells(selected)
        self.pool, self.glyphs = state.view.pool, [_GLYPHS[group.keeps] for group in state.view.spec.groups]
        key = "digit = refcount" if state.source.refcounts else "refcounts unknown"
        title = f"Blocks ({self.scale:,} to a cell)" if self.scale > 1 else f"Blocks ({key})"
        self.label(title, fitted(width, *self._legend()) if num_blocks else "")
        return rows

    def _cells(self, blocks: Iterable[int]) -> set[int]:
        return {block // self.scale for block in blocks}

    def _legend(self) -> Iterator[str]:
        """The most needed entry comes first."""
        state, spec = self.state, self.state.view.spec
        if search := state.prompts.search:
            yield f"? {len(search.blocks):,} found{'…' if state.prompts.searching.busy else ''}"
        if state.time.event and any(self.pool.states[block] == FREE for block in state.time.touched):
            yield "× evicted" if isinstance(state.time.event.event, ev.BlocksEvicted) else "× emptied"
        if self.scale > 1:
            if state.source.refcounts:
                yield "# in use"
            yield from ("░ cached", "█ hit" if state.source.requests else "█ built on")
        elif spec.is_hybrid:
            yield from dict.fromkeys(f"{_GLYPHS[group.keeps]} {_WORDS[group.keeps]}" for group in spec.groups)
        else:
            yield "▪ cached"
        if self.lit and not state.selection.preview:
            yield f"■ in #{state.selection.prompt_id}"
        if state.source.refcounts:
            yield "· free"
        if state.scope:
            yield f"dim: not {state.scope.title}"

    def settle(self) -> None:
        # Scroll to the selected block, or else to the selected prompt's last one, when that changes.
        target = self.state.selection.block
        if target is None:
            target = next(reversed(self.state.selection.resident.values()), None)
        if target is not None and (target, self.scale) != self.revealed:
            self.reveal(target // (self.columns * self.scale))
        self.revealed = (target, self.scale)

    def row(self, index: int) -> list[Segment]:
        first, cells, palette = index * self.columns, -(-len(self.state.view.pool.blocks) // self.scale), self.palette
        look, shape = self._block if self.scale == 1 else self._stretch, ("{}", " {}", " {} ")[self.cell - 1].format
        looks, scope = [], self.state.scope
        for cell in range(first, min(first + self.columns, cells)):
            glyph, style = look(cell, palette)
            if scope and not self._is_in_scope(cell, scope):
                style = palette.edge
            looks.append(self._marked(cell, glyph, style) if cell in self.marked else (glyph, style))
        runs = (list(run) for _, run in groupby(looks, key=lambda look: id(look[1])))
        return [Segment("".join([shape(glyph) for glyph, _ in run]), run[0][1]) for run in runs]

    def _is_in_scope(self, cell: int, scope: Scope) -> bool:
        """Checks only a few of the cell's blocks, as a prompt takes neighbouring blocks."""
        sample = self.pool.blocks[cell * self.scale : (cell + 1) * self.scale : self.scale // 3 + 1]
        return any(map(scope.has_block, sample))

    def _marked(self, cell: int, glyph: str, style: Style) -> tuple[str, Style]:
        state, palette = self.state, self.palette
        if cell in self.touched and glyph == "·":
            glyph, style = "×", palette.miss
        elif cell in self.found:
            glyph, style = "?", palette.accent + BOLD
        elif cell in self.lit and not glyph.isdigit():
            glyph = "■"
        if state.selection.block is not None and cell == state.selection.block // self.scale:
            return glyph, style + _REVERSE
        if cell in self.lit:
            style += palette.lit + _UNDERLINE if glyph.isdigit() else palette.lit
        return glyph, style

    def _block(self, number: int, palette: Palette) -> tuple[str, Style]:
        block = self.pool.blocks[number]
        if refcount := len(block.holders):
            return str(refcount) if refcount < 10 else "+", palette.hit + BOLD if refcount > 1 else palette.computed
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
            (f"b{number:<{digits}} ", palette.cached),
            (f"{_GLYPHS[spec.groups[block.content.group].keeps]} " if spec.is_hybrid else "", palette.cached),
            (f"idle {idle:>4} " if roomy else f"{idle:>4} ", palette.muted),
            visible(state.watched.text(block.content.token_ids[: self.line_width])),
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
