"""The engine's events, one a line."""

from rich.style import Style
from rich.text import Text

from engine import events as ev
from inspector.live.view import Entry
from inspector.tui.palette import Palette
from inspector.tui.widgets.panel import ListPanel
from inspector.wording import block_ranges, count, visible

_ENDINGS = {"stop": "done", "length": "done (length)", "error": "failed"}


class Journal(ListPanel):
    # The number of the entry under the cursor.
    chosen: int | None = None
    # Whether the reader has scrolled away from the newest, and how the last sync left things.
    held = False
    left_at = (0, 0)
    follows = 0

    def measure(self) -> int:
        self.border_title = "Events"
        return len(self.board.view.journal)

    def sync(self) -> None:
        if self.board.following:
            self.chosen = None
        # Only the reader scrolls up; a resize moves the view too, but changes the page.
        if self.scroll_offset.y + self.page >= self.num_rows or self.follows != self.board.follows:
            self.held = False
        elif self.scroll_offset.y < self.left_at[0] and self.page == self.left_at[1]:
            self.held = True
        super().sync()
        if self.num_rows and not self.held and self.chosen is None:
            self.reveal(self.num_rows - 1)
        self.left_at, self.follows = (self.scroll_offset.y, self.page), self.board.follows

    def cursor(self) -> int | None:
        row = -1 if self.chosen is None else self.chosen - self.board.view.journal[0].number
        return row if row >= 0 else None

    def choose(self, row: int) -> None:
        entry = self.board.view.journal[row]
        self.chosen = entry.number
        request = getattr(entry.event, "request", None)
        if request in self.board.view.prompts:
            self.board.select_prompt(request)
            return
        self.board.following = False
        self.board.changed()
        # It has no prompt to show in the detail panel, and may be longer than the line.
        self.notify(_describe(entry, self.palette)[0], markup=False)

    def action_move(self, rows: int) -> None:
        if self.cursor() is None:
            self.go_to(self.scroll_offset.y + self.page - 1)
        else:
            super().action_move(rows)

    def action_last(self) -> None:
        self.board.follow()

    def row(self, index: int) -> Text:
        board, palette = self.board, self.palette
        entry = board.view.journal[index]
        request = getattr(entry.event, "request", None)
        own = request is not None and request == board.prompt_id
        return Text.assemble(
            (f"{entry.step:>{len(str(board.view.step)) + 1}} ", palette.faint),
            (
                "" if request is None else f"#{request} ",
                palette.accent + Style(bold=True) if own else palette.muted,
            ),
            _describe(entry, palette),
            style=palette.cursor if entry.number == self.chosen else "",
        )


def _describe(entry: Entry, palette: Palette) -> tuple[str, Style]:
    match entry.event:
        case ev.Ready():
            return "engine ready", palette.muted
        case ev.RequestQueued(_, token_ids):
            return f"queued, {count(len(token_ids), 'token')}", Style()
        case ev.BlocksHit(_, blocks):
            return f"hit {block_ranges(blocks)}", palette.hit
        case ev.BlocksEvicted(_, blocks):
            holders = ", ".join(f"#{holder}" for holder in entry.last_holders)
            return f"evicted {block_ranges(blocks)}" + (f", last used by {holders}" if holders else ""), palette.miss
        case ev.BlocksAllocated(_, blocks):
            return f"took {block_ranges(blocks)}", palette.muted
        case ev.BlocksStored(_, contents):
            return f"stored {block_ranges(content.block for content in contents)}", palette.computed
        case ev.BlocksDiscarded(_, blocks):
            return f"discarded {block_ranges(blocks)}", palette.miss
        case ev.BlocksReleased(_, blocks):
            return f"released {block_ranges(blocks)}", palette.cached
        case ev.RequestPreempted():
            return "preempted: the pool is short", palette.miss
        case ev.RequestFinished(_, reason, message):
            style = palette.miss if reason in ("refused", "error") else palette.muted
            return _ENDINGS.get(reason, reason) + (f": {visible(message)}" if message else ""), style
        case ev.CacheCleared():
            return "cache cleared", palette.accent
        case ev.Failed(message):
            return visible(message), palette.miss
        case notice:
            return visible(str(notice)), palette.computed
