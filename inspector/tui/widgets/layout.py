"""The panels, and which of them each view shows."""

from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from inspector.tui.state.dashboard import DashboardState, Mode
from inspector.tui.widgets.block_map import BlockMap
from inspector.tui.widgets.calls import Calls, Entries
from inspector.tui.widgets.detail import Detail
from inspector.tui.widgets.diff import Diff
from inspector.tui.widgets.findings import Findings
from inspector.tui.widgets.fleet import FleetTable
from inspector.tui.widgets.journal import Journal
from inspector.tui.widgets.overview import OverviewPanel
from inspector.tui.widgets.panel import Panel
from inspector.tui.widgets.parts import Parts
from inspector.tui.widgets.plots import Plots, WholeRun
from inspector.tui.widgets.pool import EvictionOrder, SlotsPanel
from inspector.tui.widgets.prefix_tree import PrefixTree
from inspector.tui.widgets.prompts import Prompts
from inspector.tui.widgets.what_if import BeforeAfter, Changes

_TREE_BESIDE_BLOCKS = 120
# On a lower screen, the plots and an overview's finding would leave no room for what the view is for.
_TALL = 28


class _Column(Vertical):
    # Panels cover it, and drawing its background under them would take half of the time that opening a view does.
    BLANK = True


class Layout(Horizontal):
    BLANK = True

    def __init__(self, state: DashboardState) -> None:
        self._state = state
        self._prompts, self._calls = Prompts(state, "prompts"), Calls(state, "calls")
        # The panel that has the focus when each view opens.
        self.main: dict[Mode, Panel] = {
            "cache": self._prompts,
            "tree": PrefixTree(state, "tree"),
            "findings": Findings(state, "findings"),
            "fleet": FleetTable(state, "fleet"),
            "overview": OverviewPanel(state, "overview"),
            "diff": Diff(state, "diff"),
            "what_if": Changes(state, "changes"),
        }
        self.detail, self._replay = Detail(state, "detail"), BeforeAfter(state, "replay")
        self._run, self._plots = WholeRun(state, "run"), Plots(state, "plots")
        self.map, self.lru = BlockMap(state, "blocks"), EvictionOrder(state, "lru")
        self._slots, self._events = SlotsPanel(state, "slots"), Journal(state, "events")
        self._parts, self.entries = Parts(state, "parts"), Entries(state, "entries")
        left = (self._run, self._plots, *self.main.values(), self.detail, self._replay)
        right = (self.map, self.lru, self._slots, self._parts, self.entries, self._events)
        self._panels = (self._calls, *left, *right)
        self._columns = {_Column(*left, id="left"): left, _Column(*right, id="right"): right}
        super().__init__(self._calls, *self._columns, id="panels")

    def sync(self) -> None:
        self.main["cache"] = self._calls if self._state.source.calls else self._prompts
        visible = self._visible()
        # The lists under the map keep half of the height, but on a tall screen no more than they need.
        lists = min(max(self.size.height // 2, 9), 20) if visible & {self.lru, self._events} else 0
        self.map.room = self.size.height - lists - 3
        _display(self._calls, self._calls in visible)
        for column, panels in self._columns.items():
            _display(column, not visible.isdisjoint(panels))
            for panel in panels:
                _display(panel, panel in visible)
        if isinstance(focused := self.screen.focused, Panel) and focused not in visible:
            self.screen.set_focus(next(panel for panel in (*self.main.values(), *visible) if panel in visible))

    def on_resize(self) -> None:
        self._state.changed()

    def beside(self, panel: Panel, by: int) -> Panel:
        """The panel of this view that comes after this one, or before it."""
        in_order = [other for other in self._panels if other is panel or other in self._of_view()]
        return in_order[(in_order.index(panel) + by) % len(in_order)]

    def _visible(self) -> set[Panel]:
        return {panel for panel in self._panels if panel.id == self._state.full_screen} or self._of_view()

    def _of_view(self) -> set[Panel]:
        state, (width, height) = self._state, self.screen.size
        cache = {
            "blocks": (self.map, self.lru, self._events),
            "slots": (self._slots, self._events),
            "calls": (self._parts, self.entries),
        }[state.source.contents]
        beside: dict[Mode, tuple[Panel, ...]] = {
            "cache": (self.detail, *cache),
            "tree": (self.detail, *cache) if width >= _TREE_BESIDE_BLOCKS else (self.detail,),
            "findings": (self.detail, self._plots) if height >= _TALL else (self.detail,),
            "fleet": (self.detail,),
            "overview": (self._run, self.detail) if height >= _TALL else (self._run,),
            "diff": (),
            "what_if": (self._replay,),
        }
        return {self.main[state.mode], *beside[state.mode]}


def _display(widget: Widget, display: bool) -> None:
    # Left alone if unchanged, as this runs on every redraw.
    if widget.display != display:
        widget.display = display
