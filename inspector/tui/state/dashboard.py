"""The state that every panel reads, and the changes that touch several of its parts."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from engine.errors import UserError
from inspector.runtime.background import Sliced, Threaded
from inspector.sources.monitor import Monitor
from inspector.sources.sender import Sender
from inspector.tui.state.scope import Scope
from inspector.tui.state.selection import PromptList, Selection
from inspector.tui.state.tasks import Tasks
from inspector.tui.state.time_travel import TimeTravel
from inspector.tui.state.trial import Trial
from inspector.view.cache import CacheView
from inspector.view.calls import Call, Tally
from inspector.view.findings import Ranking
from inspector.view.prefix_tree import TreeNode
from inspector.view.prompts import PromptView
from inspector.view.source import Source
from inspector.view.timeline import Change
from inspector.view.watched_cache import WatchedCache

Mode = Literal["cache", "tree", "findings", "fleet", "overview", "diff", "what_if"]
# For this long, the map marks a hit, a release or an eviction.
_FLASH_SECONDS = 0.6


class DashboardState:
    def __init__(self, monitor: Monitor, sender: Sender | None, changed: Callable[[], None]) -> None:
        """`sender` is None where we only listen. `changed` redraws the panels."""
        self.monitor, self.sender, self.changed = monitor, sender, changed
        self.mode: Mode = "fleet" if len(monitor.streams) > 1 else "cache"
        # While a lesson forbids sending, the reason to give.
        self.lesson_lock: str | None = None
        # The id of the panel that has the whole screen.
        self.full_screen: str | None = None
        self._open(monitor.caches[0])

    def _open(self, watched: WatchedCache) -> None:
        self.watched, self.timeline = watched, watched.timeline
        self.time = TimeTravel(watched.timeline)
        self.selection = Selection()
        self.prompts = PromptList(watched)
        self.tasks = Tasks(watched)
        self.scope: Scope | None = None
        self.trial = Trial()

    @property
    def view(self) -> CacheView:
        return self.time.view

    @property
    def source(self) -> Source:
        return self.timeline.live.source

    @property
    def now(self) -> float:
        if self.time.past or self.monitor.is_recording:
            return self.view.time
        return time.time() + self.watched.clock_offset

    @property
    def changes(self) -> dict[int, Change]:
        """What has just happened to blocks. In a picture that stands still, that is the event on show."""
        is_moving = self.time.playing if self.time.past else not self.monitor.is_recording
        return self.timeline.changes(self.view.position, self.now - _FLASH_SECONDS if is_moving else None)

    @property
    def block_size(self) -> int:
        return self.view.info.block_size if self.view.info else 1

    @property
    def prompt(self) -> PromptView | None:
        return None if self.selection.prompt_id is None else self.view.prompts.get(self.selection.prompt_id)

    @property
    def call(self) -> Call | None:
        return self.watched.call(self.prompt) if self.prompt else None

    @property
    def tally(self) -> Tally:
        """Of a hosted cache's calls in scope, up to the moment on show."""
        among = self.scope.prompts if self.scope else None
        return self.watched.calls.tally(self.view.position, among, (self.scope, len(among or ())))

    @property
    def log_time(self) -> float | None:
        """What a hosted cache's entries age by: the wall clock while calls come as they are made, else the log's."""
        if not (self.time.past or self.monitor.is_recording):
            return self.sender.log_time if self.sender else time.time()
        requests = (prompt.request for prompt in reversed(self.view.prompts.values()))
        return next((request.time for request in requests if request and request.time is not None), None)

    @property
    def prompts_in_scope(self) -> Mapping[int, PromptView]:
        return self.scope.prompts if self.scope else self.view.prompts

    @property
    def ranking(self) -> Ranking:
        """The findings at the moment on show. They are updated only while a view that shows them is open."""
        return self.scope.ranking(self.tasks.ranking.result) if self.scope else self.tasks.ranking.result

    @property
    def num_refused(self) -> int:
        """Refused prompts were never compared, so no finding or replay has them."""
        return sum(prompt.status == "refused" for prompt in self.prompts_in_scope.values())

    @property
    def compared(self) -> PromptView | None:
        """What the selection is compared with: the pinned prompt, or else the most similar earlier prompt."""
        prompt, pinned = self.prompt, self.selection.pinned
        if prompt is None or (pinned is not None and pinned != prompt.id):
            return None if pinned is None else self.view.prompts.get(pinned)
        if (call := self.call) and call.previous is not None:
            return self.view.prompts.get(call.previous)
        earlier = prompt.report.diagnosis.earlier if prompt.report else None
        return self.view.prompts.get(earlier.index) if earlier else None

    @property
    def node(self) -> TreeNode | None:
        key = self.selection.run_key
        return self.tasks.tree.result.by_key.get(key) if self.mode == "tree" and key else None

    @property
    def background(self) -> Sequence[Sliced[Any] | Threaded[Any]]:
        return (*self.tasks.all, self.prompts.searching)

    def update(self) -> None:
        """Before each redraw: brings the list and the selection up to date, and asks for the tasks that it needs."""
        if self.time.timeline is not self.watched.timeline:
            # The proxy has started over on another cache.
            self._open(self.watched)
        view = self.view
        self.time.update()
        if self.scope:
            self.scope.update(view)
        self.prompts.update(view, self.prompts_in_scope.values())
        self._update_selection(view)
        self.tasks.want_causes()
        if len(replicas := self.monitor.replicas) > 1:
            self.tasks.want_fleet(replicas)
        if self.prompt:
            self.tasks.want_fix(self.prompt, self.block_size)
        if self.mode == "tree":
            self.tasks.want_tree(view)
        elif self.mode == "diff" and self.prompt and self.compared and self.prompt.queued.tokens:
            self.tasks.want_diff(self.compared, self.prompt)
        elif self.mode in ("findings", "overview", "what_if"):
            self.tasks.want_ranking(view)
            if self.mode == "overview":
                self.tasks.want_groups(view, self.selection.group_by)
            elif self.mode == "what_if":
                self.tasks.want_what_if(self.trial)
        elif self.mode == "fleet":
            self.tasks.want_duplicates([replica.timeline.live for replica in self.monitor.replicas])

    def _update_selection(self, view: CacheView) -> None:
        selection, event = self.selection, self.time.event
        if selection.following:
            request, newest = getattr(event.event, "request", None) if event else None, self.prompts.newest
            selection.prompt_id = request if request in self.prompts_in_scope else newest.id if newest else None
        if selection.block is not None and selection.block >= len(view.pool.blocks):
            selection.block = None
        selection.place_in_line = (
            None if selection.block is None else view.pool.places_in_line([selection.block]).get(selection.block)
        )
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

    def step_to(self, position: int) -> None:
        """Like `travel`, but the selected prompt follows the events. A selected block stays, to show its life."""
        self.selection.following = True
        self.travel(position)

    def go_to_request(self, request: int, *, travels: bool = False) -> str:
        """Selects a request and clears the filters. With `travels`, shows the cache as that request left it."""
        timeline = self.timeline
        if (prompt := timeline.live.prompts.get(request)) is None:
            known = f" The list has #{min(kept)} to #{max(kept)}." if (kept := timeline.live.prompts) else ""
            raise UserError(f"#{request} has not come yet, or is no longer kept.{known}")
        position = timeline.after_request(prompt.queued)
        if request not in self.view.prompts and self.time.horizon is not None:
            raise UserError(f"#{request} has not come yet.")
        if position is not None and (travels or request not in self.view.prompts):
            self.time.go_to(position)
        elif request not in self.view.prompts:
            self.time.go_to_end()
        if self.scope and request not in self.scope.prompts:
            self.scope = None
        self.prompts.show_all()
        self.select_prompt(request)
        return f"This is the cache as #{request} left it. Press f for live." if travels and position is not None else ""

    def narrow(self, scope: Scope | None) -> None:
        self.scope, self.selection.following = scope, True
        self.prompts.show_all()

    def show(self, mode: Mode) -> None:
        self.mode, self.selection.block = mode, None
        self.tasks.stop()
        self.changed()

    def switch_to(self, watched: WatchedCache) -> None:
        if watched is not self.watched:
            # These are found across all caches, so they outlast a switch.
            duplicates, fleet = self.tasks.duplicates, self.tasks.fleet
            self._open(watched)
            self.tasks.duplicates, self.tasks.fleet = duplicates, fleet
        self.changed()

    def find(self, source: str) -> None:
        self.prompts.find(source)
        self.selection.following = True
        self.changed()
