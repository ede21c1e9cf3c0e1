"""The causes so far, largest loss first, each with what its fix is worth."""

from collections.abc import Sequence
from heapq import nlargest
from operator import attrgetter
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from inspector.analysis.finding import Finding
from inspector.runtime.wording import count, dollars
from inspector.tui.cells import wrap_plain
from inspector.tui.state.scope import Scope
from inspector.tui.widgets.panel import ListPanel
from inspector.view.findings import subject


class Findings(ListPanel):
    PINNED = 1
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "list")]

    listed: Sequence[Finding] = ()

    def measure(self) -> int:
        state, ranking = self.state, self.state.ranking
        self.listed, chosen = ranking.all, state.selection.finding
        same = (one for one in self.listed if chosen and subject(one) == subject(chosen))
        state.selection.finding = next(same, None) or next(iter(self.listed), None)
        self.note = wrap_plain(self._scattered(), self.line_width - 1, self.app.console) if self._scattered() else []
        # With no finding, the placeholder needs three lines.
        self.fit(min(len(self.listed) or 3, max(self.screen.size.height // 5, 3)) + len(self.note))
        scope = f"in {count(ranking.sums.requests, 'prompt')}" if ranking.sums.requests else ""
        if (refused := state.num_refused) and scope:
            scope += f", without the {refused:,} refused"
        title = f"Findings in {state.scope.title}" if state.scope else "Findings"
        order = "saving" if any(finding.saved_cost for finding in ranking.findings) else "loss"
        self.label(f"{title}: largest {order} first", f"{scope}…" if state.tasks.ranking.busy else scope)
        return len(self.listed) + len(self.note) if self.listed else 0

    def _scattered(self) -> str:
        tokens = self.state.ranking.scattered_tokens
        return f"Another {tokens:,} tokens follow changes whose fixes would save little." if tokens else ""

    def cursor(self) -> int | None:
        return next((row for row, one in enumerate(self.listed) if one is self.state.selection.finding), None)

    def choose(self, row: int) -> None:
        self.state.selection.finding = self.listed[min(row, len(self.listed) - 1)]
        self.state.changed()

    async def action_list(self) -> None:
        if finding := self.state.selection.finding:
            self.state.narrow(Scope(f"finding {(self.cursor() or 0) + 1}", lambda prompt: prompt.id in finding.losses))
            await self.run_action("screen.show('cache')")

    def placeholder(self) -> str:
        return f"{self._verdict()} {self._scattered()}"

    def _verdict(self) -> str:
        ranking = self.state.ranking
        if not ranking.sums.requests:
            busy = self.state.tasks.ranking.busy
            return "\nComparing the prompts…" if busy else "\nNo prompts yet, so no findings. Press d to go back."
        if drops := ranking.conclusion.drops:
            worst = ", ".join(f"#{drop.request.index}" for drop in nlargest(5, drops, key=attrgetter("lost_tokens")))
            return f"\nThe cached count fell or stalled on {count(len(drops), 'call')}, such as {worst}."
        if why := ranking.conclusion.why_not_healthy(ranking.sums):
            return f"\nNo fault found so far, but {why}."
        if self.state.tasks.routing:
            return "\nNothing to fix on this replica, but the routing costs hits. Press v to see that."
        return "\nNothing to fix so far. Press d to go back."

    def row(self, index: int) -> Text:
        palette, ranking, is_wide = self.palette, self.state.ranking, self.line_width >= 96
        if index < 0:
            saves = "its fix saves in all traffic" if self.state.scope else "its fix saves"
            titles = f"    {'cause':<17}   tokens lost  prompts  {saves:<28}"
            return Text(f"{titles}  what happens" if is_wide else titles, palette.muted)
        if index >= len(self.listed):
            return Text(f" {self.note[index - len(self.listed)]}", palette.muted)
        finding, is_minor = self.listed[index], index >= len(ranking.findings)
        saved = finding.saved_tokens if finding.saved_cost is None else finding.saved_cost
        if saved is None or not finding.after_step:
            worth = (
                "too small to need a fix" if is_minor else "nothing" if finding.change else "not replayed",
                palette.muted,
            )
        elif saved <= 0:
            worth = ("only with the next", palette.muted)
        else:
            amount = f"{saved:,} tokens" if finding.saved_cost is None else dollars(saved)
            worth = (f"{amount}, for {finding.after_step.hit_rate:.1%} hit", palette.hit)
        return self.marked_row(
            (f"{index + 1:>2} ", palette.muted),
            (f"{finding.cause.name:<17}", palette.muted if is_minor else palette.miss),
            f"{finding.lost_tokens:>9,} ",
            (f"{finding.lost_tokens / ranking.sums.prompt_tokens:>4.0%}", palette.muted),
            f"{len(finding.losses):>9,}  ",
            (f"{worth[0]:<28}", worth[1]),
            f"  {finding.cause.title}" if is_wide else "",
            selected=finding is self.state.selection.finding,
        )
