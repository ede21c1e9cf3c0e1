"""What the user has chosen to see: the selection, and which prompts are listed in what order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from inspector.analysis.finding import Finding
from inspector.runtime.background import Sliced
from inspector.view.cache import CacheView
from inspector.view.groups import GroupBy, RequestGroup
from inspector.view.preview import Preview
from inspector.view.prompts import PromptView
from inspector.view.search import SORT_KEYS, Order, Query, TextSearch
from inspector.view.watched_cache import WatchedCache


@dataclass(slots=True)
class Selection:
    prompt_id: int | None = None
    # While a block, a run of them or a finding is selected, the detail panel shows it in place of the prompt.
    block: int | None = None
    run_key: bytes | None = None
    finding: Finding | None = None
    # In the overview.
    group_by: GroupBy = GroupBy.APPLICATION
    group: RequestGroup | None = None
    # The prompt that others are compared with, in place of their nearest earlier one.
    pinned: int | None = None
    # What the prompt being typed would match.
    preview: Preview | None = None
    # Whether it moves to each new prompt.
    following: bool = True
    # How often the user has asked to follow. Each time, the events panel scrolls to its end.
    follows: int = 0
    # Worked out before each redraw: the prompt's blocks by position, the blocks to light, and the block's place in
    # the eviction order.
    resident: dict[int, int] = field(default_factory=dict)
    lit: frozenset[int] = frozenset()
    place_in_line: int | None = None


class PromptList:
    def __init__(self, watched: WatchedCache) -> None:
        self.misses_only = False
        self.query = Query()
        self.order = Order.ARRIVAL
        self.search: TextSearch | None = None
        self.searching: Sliced[None] = Sliced(None)
        self.listed: list[PromptView] = []
        self._watched = watched

    @property
    def filtered(self) -> bool:
        return self.misses_only or bool(self.query.source)

    @property
    def newest(self) -> PromptView | None:
        among = self.listed[-1:] if self.order is Order.ARRIVAL else self.listed
        return max(among, key=lambda prompt: prompt.number, default=None)

    def find(self, source: str) -> None:
        query = Query.parse(source)
        if query.text != self.query.text:
            self.searching.stop()
            self.search = TextSearch(self._watched, query.text) if query.text else None
        self.query = query

    def show_all(self) -> None:
        self.misses_only = False
        self.find("")

    def update(self, view: CacheView, prompts: Iterable[PromptView]) -> None:
        """`prompts` are those of the view that are in scope."""
        listed = list(prompts)
        if self.misses_only:
            listed = [prompt for prompt in listed if self._watched.missed(prompt)]
        if self.query.filters:
            listed = [prompt for prompt in listed if self.query.admits(self._watched, prompt)]
        if search := self.search:
            listed = [prompt for prompt in listed if search.prompts.get(prompt.id)]
            key = (search, view.changed_at, view.num_prompts)
            self.searching.want(key, lambda: search.run(list(view.prompts.values()), list(view.pool.blocks)))
        if self.order in SORT_KEYS:
            listed.sort(key=partial(SORT_KEYS[self.order], self._watched))
        self.listed = listed
