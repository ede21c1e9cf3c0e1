"""The engine's events, one a line."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import IntEnum
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType

from engine import events as ev
from inspector.runtime.wording import block_ranges, count, visible
from inspector.tui.palette import BOLD, Palette
from inspector.tui.widgets.panel import ListPanel
from inspector.view.cache import CacheView, Entry

_ENDINGS = {"stop": "done", "length": "done, at max tokens", "error": "failed"}
# More blocks than a line can name.
_MOST_NAMED = 200
_WITH_STEPS = 70


class _Detail(IntEnum):
    COUNTS = 0
    BLOCKS = 1
    ALL = 2


class Journal(ListPanel):
    """Its cursor is the moment on show, so moving it travels in time."""

    PLACEHOLDER = "What the cache does shows here, step by step."
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "read")]

    # The entries listed when it was last measured: the timeline drops its oldest between two redraws.
    numbers: Sequence[int] = ()
    # Whether the reader has scrolled away from the newest.
    held = False
    follows_and_event: tuple[int, Entry | None] = (0, None)

    def measure(self) -> int:
        timeline = self.state.timeline
        first = self.numbers[self.top] if self.top < len(self.numbers) else 0
        self.numbers = self.state.scope.events(timeline) if self.state.scope else timeline.listed[:]
        if self.state.time.horizon is not None:
            # In a lesson, the next step's events would give its answer away.
            self.numbers = self.numbers[: bisect_left(self.numbers, self.state.time.horizon)]
        self.top = bisect_left(self.numbers, first)
        if (self.state.selection.follows, self.state.time.event) != self.follows_and_event:
            self.held, self.follows_and_event = False, (self.state.selection.follows, self.state.time.event)
        below = len(self.numbers) - self.top - self.page
        title = f"Events of {self.state.scope.title}" if self.state.scope else "Events (oldest first)"
        legend = "#3 is a prompt, b7 a block" if self.state.source.blocks else "#3 is a prompt"
        self.label(title, f"{below:,} newer" if self.held and below > 0 else legend)
        return len(self.numbers)

    def scroll_by_user(self, row: int) -> None:
        self.held = row < self.num_rows - self.page or self.state.time.past is not None
        super().scroll_by_user(row)

    def settle(self) -> None:
        if self.held:
            return
        if (row := self.cursor()) is None:
            self.scroll_top(0 if self.state.time.past else self.num_rows)
            return
        # With a little of what came before, and of what comes next.
        margin = (self.page - 1) // 3
        self.scroll_top(min(max(self.top, row + margin - self.page + 1), row - margin))

    def cursor(self) -> int | None:
        event = self.state.time.event
        return None if event is None else min(bisect_left(self.numbers, event.number), len(self.numbers) - 1)

    def choose(self, row: int) -> None:
        self.state.selection.block = None
        self.state.step_to(self.state.timeline.step(self.numbers[row], 1))

    def action_move(self, rows: int) -> None:
        if self.cursor() is None and not self.state.time.past:
            self.go_to(self.top + self.page - 1)
        else:
            super().action_move(rows)

    def action_last(self) -> None:
        self.state.follow()

    def action_read(self) -> None:
        """An event may be longer than its line."""
        if self.state.time.event:
            words, _ = _describe(self.state.time.event, self.state.view, self.palette, _Detail.ALL)
            self.notify(words, markup=False, timeout=8)

    def on_click(self, event: events.Click) -> None:
        if event.chain > 1:
            self.action_read()

    def row(self, index: int) -> Text:
        state, palette, timeline = self.state, self.palette, self.state.timeline
        if self.numbers[index] < timeline.start:
            return Text(" no longer kept", palette.faint)
        entry = timeline.entry(self.numbers[index])
        event = entry.event
        request = state.view.evictor(event) if isinstance(event, ev.BlocksEvicted) else getattr(event, "request", None)
        is_selected, current = request is not None and request == state.selection.prompt_id, entry is state.time.event
        text = self.marked_row(selected=current)
        if self.line_width >= _WITH_STEPS:
            text.append(f"step {entry.step:<{len(str(timeline.live.step))}} ", palette.faint)
        if request is not None:
            text.append(f"#{request} ", palette.accent + BOLD if is_selected else palette.muted)
        # The fullest wording that fits.
        forms = [_describe(entry, state.view, palette, detail) for detail in reversed(_Detail)]
        text.append(*next((form for form in forms if len(form[0]) <= self.line_width - len(text)), forms[-1]))
        return Text(text.plain, palette.faint) if entry.number >= state.view.position else text


def _describe(entry: Entry, view: CacheView, palette: Palette, detail: _Detail) -> tuple[str, Style]:
    event, spec, is_whole = entry.event, view.spec, detail is _Detail.ALL

    def names(blocks: Sequence[int]) -> str:
        is_listed = detail > _Detail.COUNTS and len(blocks) <= _MOST_NAMED
        return block_ranges(blocks) if is_listed or not blocks else count(len(blocks), "block")

    named = names(ev.blocks_of(event))
    of_group = event.blocks[0] if isinstance(event, ev.BlocksStored) and event.blocks else event
    if spec.is_hybrid and (group := getattr(of_group, "group", -1)) in range(len(spec.groups)):
        named = f"{spec.groups[group].keeps.value} {named}"
    match entry.event:
        case ev.Ready():
            return "ready", palette.muted
        case ev.Snapshot():
            return "caught up; events are missing" if is_whole else "events are missing", palette.computed
        case ev.RequestQueued() if view.source.contents == "calls":
            # Its size in the provider's tokens comes with its usage.
            return "sent", Style()
        case ev.RequestQueued() as queued:
            return f"queued, {count(queued.num_tokens, 'token')}", Style()
        case ev.BlocksHit():
            return f"hit {named}", palette.hit
        case ev.BlocksEvicted(unseen=unseen):
            if unseen:
                others = f"{unseen:,} that we never saw stored" if is_whole else f"{unseen:,} unseen"
                named = f"{named} and {others}" if named else others
            holders = ", ".join(f"#{holder}" for holder in entry.last_holders)
            return f"evicted {named}" + (f", last used by {holders}" if holders and is_whole else ""), palette.miss
        case ev.BlocksAllocated():
            return f"allocated {named}", palette.muted
        case ev.BlocksStored():
            return f"stored {named}", palette.computed
        case ev.ChainStored(_, known):
            if not named:
                return f"hit {names(known)}", palette.hit
            after = f", after {len(known):,} cached" if known and is_whole else ""
            return f"stored {named}{after}", palette.computed
        case ev.Incomplete(reason) | ev.Failed(reason):
            return visible(reason), palette.miss
        case ev.BlocksDiscarded():
            return f"discarded {named}", palette.miss
        case ev.BlocksReleased():
            return f"released {named}", palette.cached
        case ev.BlocksDemoted():
            return f"demoted {named}: an old state, evicted first" if is_whole else f"demoted {named}", palette.muted
        case ev.RequestAdmitted(_, cached, _, choice) if choice:
            return f"slot {choice.slot}, hit {count(cached, 'token')}", palette.hit
        case ev.RequestPreempted():
            return "preempted: no block was free" if is_whole else "preempted", palette.miss
        case ev.RequestFinished(_, reason, message):
            style = palette.miss if reason in ("refused", "error") else palette.muted
            return _ENDINGS.get(reason, reason) + (f": {visible(message)}" if message and is_whole else ""), style
        case ev.CacheCleared():
            return "cache cleared", palette.accent
        case notice:
            return visible(str(notice)), palette.computed
