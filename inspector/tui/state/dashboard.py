"""The state that every panel reads, and the changes that touch several of its parts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from engine import events as ev
from engine.errors import UserError
from inspector.sources.fleet import Fleet
from inspector.sources.sender import Sender
from inspector.tui.background import Sliced, Threaded
from inspector.tui.state.prompt_list import PromptList
from inspector.tui.state.selection import Selection
from inspector.tui.state.tasks import Tasks
from inspector.tui.state.time_travel import TimeTravel
from inspector.view.cache import CacheView
from inspector.view.prefix_tree import Node
from inspector.view.prompts import PromptView
from inspector.view.session import Session
from inspector.view.source import Source
from inspector.wording import evictor

Mode = Literal["cache", "tree", "findings", "fleet"]


@dataclass(slots=True)
class LessonRules:
    # Whether causes are shown.
    explains: bool = True
    # Why nothing may be sent just now.
    locked: str | None = None


class DashboardState:
    def __init__(self, fleet: Fleet, sender: Sender | None, changed: Callable[[], None]) -> None:
        """`sender` is None where we only listen. `changed` redraws the panels."""
        self.fleet, self.sender, self.changed = fleet, sender, changed
        self.mode: Mode = "fleet" if len(fleet.streams) > 1 else "cache"
        self.lesson = LessonRules()
        self._open(fleet.sessions[0])

    def _open(self, session: Session) -> None:
        self.session = session
        self.time = TimeTravel(session.timeline)
        self.selection = Selection()
        self.prompts = PromptList(session)
        self.tasks = Tasks(session)

    @property
    def view(self) -> CacheView:
        return self.time.view

    @property
    def source(self) -> Source:
        return self.session.timeline.live.source

    @property
    def now(self) -> float:
        return self.view.time if self.time.past or self.fleet.is_recording else time.time() + self.session.clock_offset

    @property
    def block_size(self) -> int:
        return self.view.info.block_size if self.view.info else 1

    @property
    def prompt(self) -> PromptView | None:
        return None if self.selection.prompt_id is None else self.view.prompts.get(self.selection.prompt_id)

    @property
    def node(self) -> Node | None:
        key = self.selection.run_key
        return self.tasks.tree.result.by_key.get(key) if self.mode == "tree" and key else None

    @property
    def background(self) -> Sequence[Sliced[Any] | Threaded[Any]]:
        return (*self.tasks.all, self.prompts.searching)

    def update(self) -> None:
        """Before each redraw."""
        view = self.view
        self.time.update()
        self.prompts.update(view)
        self._update_selection(view)
        self.tasks.want_causes()
        if self.prompt:
            self.tasks.want_fix(self.prompt, self.block_size)
        if self.mode == "tree":
            self.tasks.want_tree(view)
        elif self.mode == "findings":
            self.tasks.want_ranking(view)
        elif self.mode == "fleet":
            self.tasks.want_duplicates([replica.timeline.live for replica in self.fleet.replicas])

    def _update_selection(self, view: CacheView) -> None:
        selection, event = self.selection, self.time.event
        if selection.following:
            request, newest = getattr(event.event, "request", None) if event else None, self.prompts.newest
            selection.prompt_id = request if request in view.prompts else newest.id if newest else None
        if selection.block is not None and selection.block >= len(view.pool.blocks):
            selection.block = None
        selection.place_in_line = None if selection.block is None else view.pool.place_in_line(selection.block)
        selection.resident = view.resident(self.prompt) if self.prompt else {}
        if selection.preview and not self.time.past:
            selection.lit = frozenset(selection.preview.blocks)
        else:
            selection.lit = frozenset(self.node.numbers if self.node else selection.resident.values())

    def select_prompt(self, prompt_id: int) -> None:
        self.selection.prompt_id, self.selection.block, self.selection.following = prompt_id, None, False
        self.changed()

    def select_block(self, block: int) -> None:
        self.selection.block = block
        self.changed()

    def follow(self) -> None:
        self.selection.block, self.selection.following = None, True
        self.selection.follows += 1
        self.time.go_to_end()
        self.changed()

    def travel(self, position: int) -> None:
        self.time.go_to(position)
        self.changed()

    def to_eviction(self) -> str:
        """Of the selected block, or else of the selected prompt's prefix. Returns what is now on show."""
        timeline, prompt, at = self.session.timeline, self.prompt, self.selection.block
        if at is not None:
            block, later = self.view.pool.blocks[at], self.time.later_eviction(at)
            number = later.number if later else block.replaced.number if block.replaced else None
            what, reason = f"b{at}", "This block has not been evicted."
        elif prompt is None:
            raise UserError("Select a prompt or a block first.")
        else:
            evictions = prompt.report.evictions if prompt.report and self.source.blocks else ()
            number = max(evictions, key=lambda pair: pair[1])[0].event if evictions else None
            what, reason = f"what #{prompt.id} needed", "This prompt missed nothing that was evicted."
        if number is None:
            raise UserError(reason)
        if number < timeline.start:
            raise UserError("That eviction is older than the history that is kept.")
        self.selection.following, self.mode = True, "cache"
        self.prompts.show_all()
        self.travel(number + 1)
        event = timeline.entry(number).event
        did = (
            f"{evictor(self.view.evictor(event))} evicts" if isinstance(event, ev.BlocksEvicted) else "a clear removes"
        )
        return f"Here {did} {what}. Press , to step back, and f for live."

    def show(self, mode: Mode) -> None:
        self.mode, self.selection.block = mode, None
        self.tasks.stop()
        self.changed()

    def switch_to(self, session: Session) -> None:
        if session is not self.session:
            # This one is of the whole fleet.
            duplicates = self.tasks.duplicates
            self._open(session)
            self.tasks.duplicates = duplicates
        self.changed()

    def find(self, source: str) -> None:
        self.prompts.find(source)
        self.selection.following = True
        self.changed()
