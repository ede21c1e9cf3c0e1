"""The causes so far, largest loss first."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from inspector.analysis.finding import Finding
from inspector.tui.widgets.panel import ListPanel
from inspector.view.findings import Ranking
from inspector.wording import count, visible


class Findings(ListPanel):
    PINNED = 1
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "list")]

    ranking = Ranking()

    def measure(self) -> int:
        state = self.state
        self.ranking = state.tasks.ranking.result
        # A new ranking has new objects, so the selection goes by what the finding is about.
        same = (
            f
            for f in self.ranking.findings
            if state.selection.finding and _subject(f) == _subject(state.selection.finding)
        )
        state.selection.finding = next(same, None) or next(iter(self.ranking.findings), None)
        scope = f"in {count(self.ranking.prompts, 'prompt')}" if self.ranking.prompts else ""
        if scattered := self.ranking.scattered_tokens:
            scope += f"; {scattered:,} more tokens are scattered repeats"
        self.label("Findings (largest loss first)", scope + "…" * state.tasks.ranking.busy)
        return len(self.ranking.findings)

    def cursor(self) -> int | None:
        return next((row for row, f in enumerate(self.ranking.findings) if f is self.state.selection.finding), None)

    def choose(self, row: int) -> None:
        self.state.selection.finding = self.ranking.findings[row]
        self.state.changed()

    async def action_list(self) -> None:
        if finding := self.state.selection.finding:
            await self.run_action(f"screen.filter('cause:{finding.cause.kind}')")

    def placeholder(self) -> Text:
        if self.state.tasks.ranking.busy and not self.ranking.prompts:
            words = "Comparing the prompts…"
        elif self.ranking.doubt:
            words = f"No fault found so far, but {self.ranking.doubt}."
        elif self.ranking.prompts:
            words = "Nothing to fix so far. Press d to go back."
        else:
            words = "No prompts yet, so no findings. Press d to go back."
        return Text(f"\n{words}", self.palette.muted)

    def row(self, index: int) -> Text:
        palette, roomy = self.palette, self.line_width >= 100
        if index < 0:
            return Text("    tokens lost  prompts  cause    finding", palette.muted)
        finding = self.ranking.findings[index]
        share, selected = finding.lost_tokens / self.ranking.prompt_tokens, finding is self.state.selection.finding
        return Text.assemble(
            ("▸" if selected else " ", palette.cached),
            f"{finding.lost_tokens:>9,} ",
            (f"{share:>4.0%}", palette.muted),
            f"{len(finding.losses):>9,}  ",
            (f"{finding.cause.label:<9}", palette.miss),
            finding.cause.title,
            (f"  {visible(finding.cause.where)}" if roomy else "", palette.muted),
            style=palette.cursor if selected else "",
        )


def _subject(finding: Finding) -> tuple[str, int | None]:
    return finding.cause.title, finding.application
