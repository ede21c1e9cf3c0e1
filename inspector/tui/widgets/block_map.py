"""The map of the pool: every block in its place, as large as there is room for, in the colour of its prefix."""

from collections.abc import Iterator
from itertools import groupby
from typing import ClassVar, NamedTuple

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from engine.cache.groups import Keeps
from inspector.runtime.wording import count, visible
from inspector.tui.cells import shortened, wrap_plain
from inspector.tui.legend import CACHED_GLYPHS, LIT, fitted
from inspector.tui.palette import BOLD, FADES
from inspector.tui.widgets.panel import Panel
from inspector.view.blocks import CACHED, FREE, HELD, REUSED, Block
from inspector.view.timeline import Change

_REVERSE, _UNDERLINE, _STRIKE = Style(reverse=True), Style(underline=True), Style(strike=True)
_GROUPS = {Keeps.ALL: "full", Keeps.WINDOW: "window", Keeps.STATE: "state"}
# For each change to a block: its mark, and the palette's style for it.
_MARKS = {Change.HIT: ("▲", "hit"), Change.RELEASED: ("▼", "base"), Change.EVICTED: ("×", "miss")}
# The least width of a card, by its height.
_CARDS = {6: 20, 5: 16, 4: 13, 3: 11, 2: 9}
_WIDEST = 30
# Each step out from a dot for each block puts this many times more blocks in a cell.
_ZOOM = 4
# A small pool is always drawn whole, and a larger one has at least this many of its blocks drawn.
_SMALL_POOL, _LEAST_DRAWN = 64, 32


class _Shape(NamedTuple):
    """A cell's size on the screen, with the gap before it, and the number of blocks that it stands for."""

    width: int
    height: int = 1
    scale: int = 1


class BlockMap(Panel):
    PINNED = 1
    PLACEHOLDER = "The pool shows here once there is one."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left,h", "walk(-1, 0)"),
        Binding("right,l", "walk(1, 0)"),
        Binding("up,k", "walk(0, -1)"),
        Binding("down,j", "walk(0, 1)"),
        Binding("home,g", "select(0)"),
        Binding("end,G", "select(-1)"),
    ]

    # The most lines that it may take, and how many steps closer it is than the largest cells that fit in them.
    room = 3
    closer = 0
    shape, columns = _Shape(1), 1
    revealed: tuple[int | None, _Shape] = (None, shape)
    is_changing = False

    def zoom(self, by: int) -> None:
        self.closer -= by
        self.sync()

    def measure(self) -> int:
        state, self.pool = self.state, self.state.view.pool
        room = self.page if self.is_full_screen else max(self.room, 2)
        self.num_blocks, selection = self._num_to_draw(), state.selection
        # Where a cell stands for several blocks, the last line explains the shades.
        self._arrange(max(self.num_blocks, 1), max(room - 1, 1) if self.num_blocks > self.line_width * room else room)
        scale = self.shape.scale
        self.num_cells = -(-self.num_blocks // scale)
        rows = -(-self.num_cells // self.columns) * self.shape.height + (1 if scale > 1 else 0)
        self.fit(min(max(rows, 2), room))
        found = state.prompts.search.blocks if state.prompts.search else []
        self.lit, self.found = ({block // scale for block in blocks} for blocks in (selection.lit, found))
        self.selected = None if selection.block is None else selection.block // scale
        # In a cell of many blocks, something always changes, and its marks would hide the rest.
        changes = state.changes if scale <= _ZOOM or state.time.past else {}
        self.changes = {block // scale: change for block, change in changes.items()}
        self.is_changing = bool(self.changes)
        key = "digit = refcount" if self.shape.width < self.numbered else "●2 = refcount 2"
        legend = fitted(self.line_width, *self._legend()) if rows else ""
        self.label(f"Blocks ({key if state.source.refcounts else 'refcounts unknown'})", legend)
        return rows

    def _num_to_draw(self) -> int:
        """Until the pool has filled, its free end is left out, in steps large enough that the cells seldom move."""
        pool = self.pool
        if pool.evictions or len(pool.blocks) <= _SMALL_POOL:
            return len(pool.blocks)
        used = max(len(pool.states.rstrip(bytes([FREE]))), self.state.selection.block or 0, _LEAST_DRAWN - 1)
        step = 2 ** (used.bit_length() - 2)
        return min((used // step + 1) * step, len(pool.blocks))

    def _arrange(self, num_blocks: int, room: int) -> None:
        """Chooses the largest cells with which the whole pool fits, zooms, and stretches them to the panel's width."""
        # The gap, a number as in `b12`, a space, a glyph, and a refcount or a rank.
        self.numbered = max(2 * len(str(num_blocks - 1)) + 3, 6)
        shapes = [_Shape(max(width, self.numbered + 2), height) for height, width in _CARDS.items()]
        shapes += map(_Shape, (self.numbered, 3, 2, 1))
        most = -(-num_blocks // (self.line_width * room))
        scales = (most // _ZOOM**steps for steps in reversed(range(most.bit_length())))
        shapes += (_Shape(1, 1, scale) for scale in scales if scale > 1)
        capacities = (self.line_width // width * (room // height) * scale for width, height, scale in shapes)
        fitting = next(at for at, capacity in enumerate(capacities) if capacity >= num_blocks)
        self.closer = min(max(self.closer, fitting + 1 - len(shapes)), fitting)
        shape = shapes[fitting - self.closer]
        self.columns = max(self.line_width // shape.width, 1)
        if shape.width > 1 and not self.closer:
            widest = _WIDEST if shape.height > 1 else shape.width + 1
            self.columns = max(-(-num_blocks // (room // shape.height)), self.line_width // widest, 1)
        self.shape = shape._replace(width=self.line_width // self.columns)

    def _legend(self) -> Iterator[str]:
        """The most needed entry comes first."""
        state, spec = self.state, self.state.view.spec
        if self.shape.scale > 1:
            yield f"1 cell = {self.shape.scale:,} blocks"
        if search := state.prompts.search:
            yield f"? {len(search.blocks):,} found{'…' if state.prompts.searching.busy else ''}"
        yield from (f"{mark} {change.value}" for change, (mark, _) in _MARKS.items() if change in self.changes.values())
        if spec.is_hybrid and self.shape.scale == 1:
            yield from dict.fromkeys(f"{CACHED_GLYPHS[group.keeps]} {_GROUPS[group.keeps]}" for group in spec.groups)
        elif self.shape.width >= self.numbered:
            yield "▪1 is evicted next" if state.source.eviction_order else "▪1 is oldest"
        elif self.shape.scale == 1:
            yield "▪ cached"
        if state.source.refcounts and (left_out := len(self.pool.blocks) - self.num_blocks):
            yield f"{left_out:,} more free"
        yield f"dim: not {state.scope.title}" if state.scope else "colour = prefix"
        yield "· free" if state.source.refcounts else ""
        yield "+ - zoom"

    def settle(self) -> None:
        # Scroll to the selected block, or else to the selected prompt's last one, when that changes.
        selection, (width, height, scale) = self.state.selection, self.shape
        target = next(reversed(selection.resident.values()), None) if selection.block is None else selection.block
        if target is not None and (target, self.shape) != self.revealed:
            first = target // scale // self.columns * height
            self.reveal(first + height - 1)
            self.reveal(first)
        self.revealed = (target, self.shape)
        self.scroll_top(self.top)
        self.drawn: dict[int, list[list[Segment]]] = {}
        first, end = self.top // height * self.columns, -(-(self.top + self.page) // height) * self.columns
        self.places = self.pool.places_in_line(range(first, min(end, self.num_cells))) if width > 1 else {}
        self.num_idle = self.pool.num_idle if self.places else 0
        # The selected prompt's chain ends with its last full block, or with what is left of its reply.
        prompt = self.state.prompt
        full = min(prompt.num_tokens // self.state.block_size, len(prompt.table)) if prompt else 0
        self.length = max(full, max(selection.resident, default=-1) + 1)
        self.positions = {block: f" {position + 1}/{self.length}" for position, block in selection.resident.items()}

    def row(self, index: int) -> Text | list[Segment]:
        if index < 0:
            return self._heading()
        row, line = divmod(index, self.shape.height)
        cells = range(row * self.columns, min((row + 1) * self.columns, self.num_cells))
        if not cells:
            shades = "░ never hit  ▒▓█ hit more" if self.state.source.requests else "░ cached  ▒▓█ built on"
            return Text(f" {shades}", self.palette.muted)
        if self.shape.width == 1:
            runs = (list(run) for _, run in groupby(self._dots(cells), key=lambda look: id(look[1])))
            return [Segment("".join([glyph for glyph, _ in run]), run[0][1]) for run in runs]
        if cells.start not in self.drawn:
            self.drawn = {number: self._card(number) for number in cells}
        return [segment for number in cells for segment in self.drawn[number][line]]

    def _heading(self) -> Text:
        """Who holds the selected block; or else the selected prompt's blocks, in the prompt's order."""
        state, palette, selection, prompt = self.state, self.palette, self.state.selection, self.state.prompt
        if selection.block is not None:
            block = self.pool.blocks[selection.block]
            unheld = "is cached, and held by none" if block.content else "is free"
            if self.changes.get(selection.block // self.shape.scale) is Change.EVICTED:
                unheld = "has just been evicted"
            return Text(f" b{selection.block} " + (f"is held by {_holders(block)}" if block.holders else unheld))
        if selection.preview or state.node or prompt is None:
            what = "would match" if selection.preview else "are in this run"
            return Text(f"{LIT}{count(len(selection.lit), 'block')} {what}" if self.lit else "", palette.muted)
        text = Text(f"{LIT}#{prompt.id} ")

        def style_of(position: int) -> str:
            if position not in selection.resident:
                return "miss"
            return "hit" if position * state.block_size < prompt.cached_ids else "computed"

        runs = [(style, [*map(selection.resident.get, run)]) for style, run in groupby(range(self.length), style_of)]
        # Leave out the middle of each run until the chain fits, as what matters is where the hit ends.
        for kept in range(max(self.line_width // (self.numbered // 2), 1), 0, -1):
            names = [(style, _chain(blocks, kept)) for style, blocks in runs]
            if len(text) + sum(len(name) + 1 for _, name in names) <= self.line_width + 1:
                break
        return text + Text("→", palette.faint).join(Text(name, getattr(palette, style)) for style, name in names)

    def _glyph(self, block: Block) -> str:
        if refcount := len(block.holders):
            return str(refcount) if refcount < 10 else "+"
        return CACHED_GLYPHS[self.state.view.spec.groups[block.content.group].keeps] if block.content else "·"

    def _dots(self, cells: range) -> Iterator[tuple[str, Style]]:
        palette, scale, scope, blocks = self.palette, self.shape.scale, self.state.scope, self.pool.blocks
        states = self.pool.states
        for cell in cells:
            # A prompt takes neighbouring blocks, so a cell's first and last stand for all of them.
            start = cell * scale
            block, last = blocks[start], blocks[min(start + scale, len(blocks)) - 1]
            if (held := states.find(HELD, start, start + scale)) >= 0:
                block = last = blocks[held]
            glyph = self._glyph(block) if block.holders or scale == 1 else _shade(states[start : start + scale])
            if glyph == "·":
                style = palette.faint
            else:
                is_mixed = last.content is not None and last.colour != block.colour
                style = palette.muted if is_mixed else palette.prefixes[block.colour].ink
            if scope and not scope.has_block(block):
                style = palette.edge
            if cell in self.changes:
                mark, name = _MARKS[self.changes[cell]]
                glyph, style = mark if glyph == "·" or name == "miss" else glyph, getattr(palette, name) + _REVERSE
            if cell in self.found:
                glyph, style = "?", palette.base + BOLD
            elif cell in self.lit:
                glyph, style = (glyph, style + _UNDERLINE) if glyph in "+123456789" else (LIT, style + palette.lit)
            yield glyph, (palette.base + _REVERSE if cell == self.selected else style)

    def _card(self, number: int) -> list[list[Segment]]:
        """Its lines. A card is bright while the block is in use, and then fades as its eviction comes nearer."""
        state, palette, block = self.state, self.palette, self.pool.blocks[number]
        colour, change, width = palette.prefixes[block.colour], self.changes.get(number), self.shape.width - 1
        if not (block.holders or block.content) or (state.scope and not state.scope.has_block(block)):
            top = body = palette.empty
        elif block.holders:
            top, body = colour.held, colour.body
        else:
            top, body = colour.idle[self.places[number] * FADES // self.num_idle], colour.idle_body
        mark = Segment(LIT if number in self.lit else " ", palette.base)
        if change:
            glyph, ink = _MARKS[change][0], getattr(palette, _MARKS[change][1])
            # Before a number, the mark of an eviction would read as "times". The title has it instead.
            mark = mark if change is Change.EVICTED else Segment(glyph, ink)
            top = top if change is Change.RELEASED else palette.base + ink + _REVERSE
        if number in self.found:
            mark = Segment("?", BOLD)
        if number == self.selected:
            mark, top = mark if change in (Change.HIT, Change.RELEASED) else Segment("▸"), palette.base + _REVERSE
        if block.holders and self.shape.height == 1:
            # Bright cells would merge with those below.
            top += _UNDERLINE
        lines = [[mark, Segment(self._title(number, block, width), top)]]
        if self.shape.height > 1:
            edge = Segment(LIT if number in self.lit else " ", palette.base)
            lines += ([edge, line] for line in self._body(number, block, width, body))
        return lines

    def _title(self, number: int, block: Block, width: int) -> str:
        """The spare room comes last, so that a block's number is nearer to its own state than to its neighbour's."""
        is_evicted = self.changes.get(number) is Change.EVICTED
        glyph = "×" if is_evicted else self._glyph(block)
        if self.shape.width < self.numbered:
            return glyph.center(width)
        if is_evicted:
            short, words = glyph, "× evicted"
        elif block.holders:
            short, words = f"●{len(block.holders)}", f"● ref {len(block.holders)}"
        elif block.content:
            short, words = f"{glyph}{self.places[number] + 1}", f"{glyph} LRU {self.places[number] + 1}"
        else:
            short, words = glyph, "free"
        if width > self.numbered:
            return f"b{number} {words if width > self.numbered + 5 else short}".ljust(width)[:width]
        return f"{'b' if width == self.numbered else ''}{number}{short}".ljust(width)[:width]

    def _body(self, number: int, block: Block, width: int, style: Style) -> list[Segment]:
        """A few of its words; and on a tall card, its holders or hits, and its place in the selected prompt."""
        content, height = block.content, self.shape.height - 1
        if self.changes.get(number) is Change.EVICTED and block.replaced:
            content, style = block.replaced.content, style + self.palette.miss + _STRIKE
        words = "not yet full" if block.holders else ""
        if content:
            words = visible(self.state.watched.words(content.token_ids[: width * height]))
        lines = (wrap_plain(words, width, self.app.console) if height > 1 else [words]) + [""] * height
        made = [Segment(shortened(line.rstrip(), width, pad=True), style) for line in lines[:height]]
        if height > 2 and content is block.content and words:
            place = self.positions.get(number, "")
            use, ink = _holders(block) or count(block.hits, "hit"), self.palette.prefixes[block.colour].ink
            made[-1] = Segment(shortened(use, width - len(place), pad=True) + place, style + ink)
        return made

    def action_walk(self, across: int, down: int) -> None:
        block = self.state.selection.block
        moved = (across + down * self.columns) * self.shape.scale
        self._select(self.state.selection.resident.get(0, 0) if block is None else block + moved)

    def action_select(self, block: int) -> None:
        self._select(block % max(len(self.pool.blocks), 1))

    def on_click(self, event: events.Click) -> None:
        width, height, scale = self.shape
        if (at := self.row_at(event)) and at[1] // width < self.columns:
            self._select((at[0] // height * self.columns + at[1] // width) * scale)

    def _select(self, block: int) -> None:
        if 0 <= block < len(self.state.view.pool.blocks):
            self.state.select_block(block)


def _shade(states: bytearray) -> str:
    """The glyph for several blocks that none holds."""
    if REUSED in states:
        return "▒▓█"[min(3 * states.count(REUSED) // len(states), 2)]
    return "░" if CACHED in states else "·"


def _holders(block: Block) -> str:
    return " ".join(f"#{holder}" for holder in block.holders)


def _chain(blocks: list[int | None], kept: int) -> str:
    """As in `b3→b4…b9`, with `kept` blocks before the last."""
    if None in blocks:
        return f"{len(blocks):,} gone"
    *first, last = (f"b{block}" for block in blocks[: min(kept, len(blocks) - 1)] + blocks[-1:])
    return "→".join(first) + "…" + last if len(blocks) > kept + 1 else "→".join([*first, last])
