"""Which prompts are listed, and in what order."""

from collections.abc import Iterable
from functools import partial

from inspector.tui.background import Sliced
from inspector.view.cache import CacheView
from inspector.view.prompts import PromptView
from inspector.view.search import SORT_KEYS, Order, Query, TextSearch
from inspector.view.watched_cache import WatchedCache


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
            listed = [prompt for prompt in listed if prompt.leading_miss]
        if self.query.filters:
            listed = [prompt for prompt in listed if self.query.admits(self._watched, prompt)]
        if search := self.search:
            listed = [prompt for prompt in listed if search.prompts.get(prompt.id)]
            key = (search, view.changed_at, view.num_prompts)
            self.searching.want(key, lambda: search.run(list(view.prompts.values()), list(view.pool.blocks)))
        if self.order in SORT_KEYS:
            listed.sort(key=partial(SORT_KEYS[self.order], self._watched))
        self.listed = listed
