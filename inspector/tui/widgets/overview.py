"""The traffic by application, session, model or tenant: where the tokens are computed, and why."""

from collections.abc import Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import clamp

from inspector.runtime.wording import dollars
from inspector.tui.bars import share_bar
from inspector.tui.cells import shortened
from inspector.tui.legend import fitted
from inspector.tui.state.scope import Scope
from inspector.tui.widgets.panel import ListPanel
from inspector.view.findings import subject
from inspector.view.groups import GroupBy, RequestGroup

_LEAD = " group by "
_FINDING_WIDTH = 20


class OverviewPanel(ListPanel):
    PINNED = 2
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "narrow"),
        Binding("left,h", "turn(-1)"),
        Binding("right,l", "turn(1)"),
        *(Binding(str(number), f"group_by({number - 1})") for number in range(1, len(GroupBy) + 1)),
    ]

    groups: Sequence[RequestGroup] = ()
    has_costs = False

    def measure(self) -> int:
        state, selection = self.state, self.state.selection
        self.groups = [group for group in state.tasks.groups.result if group.by is selection.group_by]
        same = (group for group in self.groups if selection.group and group.key == selection.group.key)
        selection.group = next(same, None) or next(iter(self.groups), None)
        self.has_costs = any(group.sums.priced for group in self.groups)
        kept = f", of the last {n:,} prompts" if (n := len(state.view.prompts)) < state.view.num_prompts else ""
        legend = fitted(
            self.line_width,
            "■ cached □ computed",
            "an application is one system prompt" if selection.group_by is GroupBy.APPLICATION else "",
            "" if self.has_costs else "--prices adds the cost",
        )
        self.label(f"Overview: most computed tokens first{kept}", legend)
        return len(self.groups)

    def cursor(self) -> int | None:
        return next((row for row, group in enumerate(self.groups) if group is self.state.selection.group), None)

    def choose(self, row: int) -> None:
        self.state.selection.group = self.groups[row]
        self.state.changed()

    def action_group_by(self, place: int) -> None:
        self.state.selection.group_by, self.state.selection.group = list(GroupBy)[place % len(GroupBy)], None
        self.state.changed()

    def action_turn(self, by: int) -> None:
        self.action_group_by(list(GroupBy).index(self.state.selection.group_by) + by)

    async def action_narrow(self) -> None:
        if group := self.state.selection.group:
            self.state.narrow(Scope.of_group(group))
            await self.run_action("screen.show('cache')")

    def on_click(self, event: events.Click) -> None:
        edge = 1 + len(_LEAD)
        for place, by in enumerate(GroupBy) if event.y == 1 else ():
            if edge <= event.x < (edge := edge + len(by) + 3):
                self.action_group_by(place)

    def placeholder(self) -> Text:
        busy = self.state.tasks.groups.busy
        return Text("\nCounting…" if busy else "\nNo prompts yet. Press esc to go back.", self.palette.muted)

    def row(self, index: int) -> Text:
        palette, by, bar = self.palette, self.state.selection.group_by, 10 if self.line_width >= 96 else 4
        if index == -2:
            chosen = palette.cursor + Style(bold=True)
            tabs = ((f"[{tab}] ", chosen) if tab is by else (f" {tab}  ", palette.muted) for tab in GroupBy)
            return Text.assemble((_LEAD, palette.muted), *tabs)
        cost_width = 10 if self.has_costs else 0
        width = clamp(self.line_width - bar - _FINDING_WIDTH - 28 - cost_width, len(by), 60)
        if index < 0:
            cost = f"{'cost' if self.has_costs else '':>{cost_width}}"
            return Text(f" {by:<{width}} prompts {'hit rate':>{bar + 5}}  computed{cost}  top finding", palette.muted)
        group, sums = self.groups[index], self.groups[index].sums
        name = group.title if group.is_user else f"{group.name} {group.text}".strip()
        return self.marked_row(
            shortened(name, width, pad=True),
            f"{sums.requests:>8,} ",
            share_bar(sums.hit_rate, bar, palette),
            f"{sums.hit_rate:>5.0%}{sums.uncached_tokens:>10,}",
            f" {dollars(sums.cost) if sums.priced else '-':>9}  " if self.has_costs else "  ",
            self._finding(group),
            selected=group is self.state.selection.group,
        )

    def _finding(self, group: RequestGroup) -> Text:
        state, palette = self.state, self.palette
        if group.finding is None:
            return Text(
                "checking…" if state.tasks.ranking.busy and not state.ranking.sums.requests else "none", palette.muted
            )
        known = [subject(finding) for finding in state.ranking.findings]
        if (about := subject(group.finding)) not in known:
            return Text(f"{group.finding.cause.name} (minor)", palette.muted)
        return Text(f"▲{known.index(about) + 1} {group.finding.cause.name}", palette.miss)
