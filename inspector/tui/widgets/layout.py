"""The panels, and which of them each view shows."""

from textual.containers import Horizontal, Vertical

from inspector.tui.state.dashboard import DashboardState, Mode
from inspector.tui.widgets.detail import Detail
from inspector.tui.widgets.diff import Diff
from inspector.tui.widgets.findings import Findings
from inspector.tui.widgets.fleet import FleetTable
from inspector.tui.widgets.journal import Journal
from inspector.tui.widgets.overview import Overview
from inspector.tui.widgets.panel import Panel
from inspector.tui.widgets.plots import Plots, WholeRun
from inspector.tui.widgets.pool import BlockMap, EvictionOrder, Slots
from inspector.tui.widgets.prefix_tree import PrefixTree
from inspector.tui.widgets.prompts import Prompts
from inspector.tui.widgets.what_if import BeforeAfter, Changes

_TREE_BESIDE_BLOCKS = 120
# On a lower screen, the plots and an overview's finding would leave no room for what the view is for.
_TALL = 28


class Layout(Horizontal):
    def __init__(self, state: DashboardState) -> None:
        self._state = state
        # The panel that has the focus when each view opens.
        self.main: dict[Mode, Panel] = {
            "cache": Prompts(state, "prompts"),
            "tree": PrefixTree(state, "tree"),
            "findings": Findings(state, "findings"),
            "fleet": FleetTable(state, "fleet"),
            "overview": Overview(state, "overview"),
            "diff": Diff(state, "diff"),
            "what_if": Changes(state, "changes"),
        }
        self.detail, self.map, self.lru = (
            Detail(state, "detail"),
            BlockMap(state, "blocks"),
            EvictionOrder(state, "lru"),
        )
        self._run, self._plots = WholeRun(state, "run"), Plots(state, "plots")
        self._replay, self._slots, self._events = (
            BeforeAfter(state, "replay"),
            Slots(state, "slots"),
            Journal(state, "events"),
        )
        left = (self._run, self._plots, *self.main.values(), self.detail, self._replay)
        right = (self.map, self.lru, self._slots, self._events)
        self._columns = {Vertical(*left, id="left"): left, Vertical(*right, id="right"): right}
        super().__init__(*self._columns, id="panels")

    def sync(self) -> None:
        shown = self._shown()
        for column, panels in self._columns.items():
            for widget, display in ((column, not shown.isdisjoint(panels)), *((one, one in shown) for one in panels)):
                if widget.display != display:
                    widget.display = display
        if isinstance(focused := self.screen.focused, Panel) and focused not in shown:
            self.screen.set_focus(next((one for one in self.main.values() if one in shown), None) or next(iter(shown)))

    def beside(self, panel: Panel, by: int) -> Panel:
        """The panel of this view that comes after this one, or before it."""
        own = [one for panels in self._columns.values() for one in panels if one is panel or one in self._of_view()]
        return own[(own.index(panel) + by) % len(own)]

    def _shown(self) -> set[Panel]:
        whole = {one for panels in self._columns.values() for one in panels if one.id == self._state.full_screen}
        return whole or self._of_view()

    def _of_view(self) -> set[Panel]:
        state, (width, height) = self._state, self.screen.size
        cache = (self.map, self.lru) if state.watched.timeline.live.source.blocks else (self._slots,)
        beside: dict[Mode, tuple[Panel, ...]] = {
            "cache": (self.detail, *cache, self._events),
            "tree": (self.detail, *(*cache, self._events) * (width >= _TREE_BESIDE_BLOCKS)),
            "findings": (self.detail, *(self._plots,) * (height >= _TALL)),
            "fleet": (self.detail,),
            "overview": (self._run, *(self.detail,) * (height >= _TALL)),
            "diff": (),
            "what_if": (self._replay,),
        }
        return {self.main[state.mode], *beside[state.mode]}
