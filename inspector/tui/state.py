"""What the panels share: the moment on show, and what is selected in it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from engine import events as ev
from engine.errors import UserError
from inspector.analysis.result import Finding
from inspector.sources.fleet import Fleet
from inspector.sources.sender import Sender
from inspector.tui.background import Sliced, Threaded
from inspector.view import duplicates, prefix_tree
from inspector.view.cache import CacheView, Entry
from inspector.view.findings import Ranking, rank
from inspector.view.preview import Preview
from inspector.view.prompt_fix import FixedPair, fix_prompt
from inspector.view.prompts import PromptView
from inspector.view.search import ORDERS, Query, TextSearch
from inspector.view.session import Session
from inspector.wording import evictor

Mode = Literal["cache", "tree", "findings", "fleet"]

_AT_ONCE_SECONDS = 0.003


class DashboardState:
    def __init__(self, fleet: Fleet, sender: Sender | None, changed: Callable[[], None]) -> None:
        self.fleet = fleet
        # The cache on show.
        self.session = fleet.sessions[0]
        # None where we only listen.
        self.sender = sender
        # Redraws the panels.
        self.changed = changed
        self.mode: Mode = "fleet" if len(fleet.streams) > 1 else "cache"
        # The moment on show while paused. The timeline's live view goes on without it.
        self.past: CacheView | None = None
        # Whether that moment moves on by itself, at the pace that the events came.
        self.playing = False
        # In a lesson: how far the learner may see, and whether causes are shown.
        self.horizon: int | None = None
        self.explains = True
        # Why nothing may be sent just now.
        self.locked: str | None = None
        self.prompt_id: int | None = None
        # While a block, a run of them or a finding is selected, the detail panel shows it in place of the prompt.
        self.block: int | None = None
        self.run_key: bytes | None = None
        self.finding: Finding | None = None
        # Whether the selection moves to each new prompt.
        self.following = True
        # How often the user has asked to follow, which also sends the events to their end.
        self.follows = 0
        self.misses_only = False
        self.query = Query()
        self.order = "arrival"
        self.search: TextSearch | None = None
        self.preview: Preview | None = None
        self.tree: Sliced[prefix_tree.Tree] = Sliced(prefix_tree.Tree())
        self.duplicates: Sliced[duplicates.Duplicates] = Sliced(duplicates.Duplicates())
        self.searching: Sliced[None] = Sliced(None)
        self.ranking: Threaded[Ranking] = Threaded(Ranking())
        self.fixed_pair: Threaded[FixedPair | None] = Threaded(None)
        # Derived by `update`: the prompts listed, the selected one's blocks by position, and the blocks to light.
        self.listed: list[PromptView] = []
        self.resident: dict[int, int] = {}
        self.lit: frozenset[int] = frozenset()
        # The selected block's, in the eviction order.
        self.place_in_line: int | None = None
        # While paused: the last event on show, and the blocks that it names.
        self.event: Entry | None = None
        self.touched: frozenset[int] = frozenset()

    @property
    def view(self) -> CacheView:
        return self.past or self.session.timeline.live

    @property
    def now(self) -> float:
        return self.view.time if self.past or self.fleet.is_recording else time.time() + self.session.clock_offset

    @property
    def block_size(self) -> int:
        return self.view.info.block_size if self.view.info else 1

    @property
    def prompt(self) -> PromptView | None:
        return None if self.prompt_id is None else self.view.prompts.get(self.prompt_id)

    @property
    def node(self) -> prefix_tree.Node | None:
        return self.tree.result.by_key.get(self.run_key) if self.mode == "tree" and self.run_key else None

    @property
    def filtered(self) -> bool:
        return self.misses_only or bool(self.query.source)

    @property
    def tasks(self) -> Sequence[Sliced[Any] | Threaded[Any]]:
        return (self.tree, self.duplicates, self.searching, self.ranking, self.fixed_pair)

    @property
    def inferred(self) -> bool:
        """Whether the cache on show is another server's, whose stream has no requests, hits or refcounts."""
        info = self.session.timeline.live.info
        return (
            info.inferred
            if info
            else self.sender is None and self.session.stats.kind not in ("prefix-inspect", "proxy")
        )

    def update(self) -> None:
        view, timeline = self.view, self.session.timeline
        self._list()
        self.event = timeline.last_listed(view.position) if self.past else None
        self.touched = frozenset(ev.blocks_of(self.event.event) if self.event else ())
        if self.following:
            request = getattr(self.event.event, "request", None) if self.event else None
            newest = max(self.listed, key=lambda prompt: prompt.number, default=None) if ORDERS[self.order] else None
            newest = newest or (self.listed[-1] if self.listed else None)
            self.prompt_id = request if request in view.prompts else newest.id if newest else None
        if self.block is not None and self.block >= len(view.pool.blocks):
            self.block = None
        self.place_in_line = None if self.block is None else view.pool.place_in_line(self.block)
        self.resident = view.resident(self.prompt) if self.prompt else {}
        if self.preview and not self.past:
            self.lit = frozenset(self.preview.blocks)
        else:
            self.lit = frozenset(self.node.numbers if self.node else self.resident.values())
        self._order_work(view)

    def _list(self) -> None:
        listed = list(self.view.prompts.values())
        if self.misses_only:
            listed = [prompt for prompt in listed if prompt.leading_miss]
        if self.query.filters:
            listed = list(filter(self.query.admits, listed))
        if self.search:
            listed = [prompt for prompt in listed if self.search.prompts.get(prompt.id)]
        if key := ORDERS[self.order]:
            listed.sort(key=key)
        self.listed = listed

    def _order_work(self, view: CacheView) -> None:
        """Each task copies what it needs when it starts, as the view moves on while it runs."""
        session = self.session
        if self.mode == "tree":
            self.tree.want((session, view.changed_at), lambda: prefix_tree.build(list(view.pool.blocks)))
            # A small one is done at once, and so shows the same moment as the other panels.
            self.tree.advance(time.monotonic() + _AT_ONCE_SECONDS)
        if self.mode == "fleet":
            views = [replica.timeline.live for replica in self.fleet.replicas]
            changes = tuple(one.changed_at for one in views)
            self.duplicates.want(changes, lambda: duplicates.find([list(one.pool.blocks) for one in views]))
        if search := self.search:
            key = (search, view.changed_at, view.num_prompts)
            self.searching.want(key, lambda: search.run(list(view.prompts.values()), list(view.pool.blocks)))
        if self.mode == "findings":
            work = partial(rank, list(view.prompts.values()), session.encoder, self.block_size)
            self.ranking.want((session, view.num_prompts, view.prompt_tokens), work)
        if (prompt := self.prompt) and prompt.case and any(reason.cause.fix for reason in prompt.case.reasons):
            self.fixed_pair.want(
                (session, prompt.id), partial(fix_prompt, prompt.case, session.encoder, self.block_size)
            )

    def select_prompt(self, prompt_id: int) -> None:
        self.prompt_id, self.block, self.following = prompt_id, None, False
        self.changed()

    def select_block(self, block: int) -> None:
        self.block = block
        self.changed()

    def follow(self) -> None:
        self.block, self.past, self.following = None, None, True
        self.follows += 1
        self.changed() if self.horizon is None else self.travel(self.horizon)

    def travel(self, position: int) -> None:
        """Pause at a position, or at the nearest one that is still on record."""
        position = position if self.horizon is None else min(position, self.horizon)
        self.past, self.playing = self.session.timeline.at(position, self.past), False
        self.changed()

    def play_on(self, seconds: float) -> None:
        """Waits between events are cut to the time between two calls."""
        timeline = self.session.timeline
        if self.past and self.playing:
            position = timeline.played_on(max(self.past.position, timeline.start), seconds)
            if self.horizon is not None:
                self.past = timeline.at(min(position, self.horizon), self.past)
            else:
                self.past = timeline.at(position, self.past) if position < timeline.end else None

    def to_eviction(self) -> str:
        """Of the selected block, or else of the selected prompt's prefix. Returns what is now on show."""
        timeline, prompt = self.session.timeline, self.prompt
        if self.block is not None:
            block, later = self.view.pool.blocks[self.block], self.later_eviction(self.block)
            number = later.number if later else block.replaced.number if block.replaced else None
            what, reason = f"b{self.block}", "This block has not been evicted."
        elif prompt is None:
            raise UserError("Select a prompt or a block first.")
        else:
            departure = prompt.case.departure if prompt.case else None
            number = departure.number if departure else None
            what, reason = f"what #{self.prompt_id} needed", "This prompt missed nothing that was evicted."
        if number is None:
            raise UserError(reason)
        if number < timeline.start:
            raise UserError("That eviction is older than the history that is kept.")
        self.following, self.mode, self.misses_only, self.query, self.search = True, "cache", False, Query(), None
        self.travel(number + 1)
        event = timeline.entry(number).event
        did = f"{evictor(event.request)} evicts" if isinstance(event, ev.BlocksEvicted) else "a clear removes"
        return f"Here {did} {what}. Press , to step back, and f for live."

    def later_eviction(self, block: int) -> Entry | None:
        """What ends the present life of a block, if that is on record."""
        known = self.past and self.past.position >= self.session.timeline.start and self.past.pool.blocks[block].content
        entry = self.session.timeline.next_eviction(block, self.view.position) if known else None
        return None if entry is None or isinstance(entry.event, ev.Snapshot) else entry

    def show(self, mode: Mode) -> None:
        self.mode, self.block = mode, None
        self.tree.stop()
        self.duplicates.stop()
        self.ranking.stop()
        self.changed()

    def switch_to(self, session: Session) -> None:
        if session is not self.session:
            self.session, self.past, self.block, self.following = session, None, None, True
            self.tree, self.ranking = Sliced(prefix_tree.Tree()), Threaded(Ranking())
            self.searching.stop()
            self.query, self.search = Query(), None
        self.changed()

    def find(self, source: str) -> None:
        query = Query.parse(source)
        if query.text != self.query.text:
            self.searching.stop()
            self.search = TextSearch(self.session, query.text) if query.text else None
        self.query, self.following = query, True
        self.changed()
