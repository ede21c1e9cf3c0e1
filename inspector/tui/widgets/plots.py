"""The plots: of the latest prompts, and of the whole run."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.style import Style
from rich.text import Text
from textual import events

from inspector.runtime.wording import count, milliseconds
from inspector.tui.bars import columns
from inspector.tui.legend import fitted
from inspector.tui.widgets.panel import Panel
from inspector.view.run_history import RunHistory, Series

_AXIS_WIDTH = 6
_MOST_MARKS = 9


class _Plot(NamedTuple):
    caption: str
    # What its full height stands for.
    top: str
    shares: Sequence[float]
    styles: Sequence[Style]


class Plots(Panel):
    """Hit rate, pool use and first-token time, with a column for each of the latest prompts."""

    PLACEHOLDER = "The plots begin with the first prompt."

    def measure(self) -> int:
        height = self.page - 1 if self.is_full_screen else min(max((self.screen.size.height - 18) // 4, 2), 6)
        self.fit(height + 1)
        plots = self._plots(Series.of(self.state.prompts_in_scope, self.line_width))
        width = max(self.line_width // max(len(plots), 1) - 10, 4)
        plots = self._plots(series := Series.of(self.state.prompts_in_scope, width))
        self.lines = [Text() for _ in range(height + 1)] if plots else []
        for plot in plots:
            self.lines[0].append(f"{'':9}{plot.caption[: width + 1]:<{width + 1}}", "bold")
            for row, glyphs in enumerate(columns(plot.shares, height)):
                scale = plot.top if not row else "0" if row == height - 1 else ""
                line = self.lines[row + 1].append(f"{scale:>8}│", self.palette.muted)
                line.append_tokens(zip(glyphs, plot.styles, strict=False)).append(" " * (width + 1 - len(glyphs)))
        colours = "TTFT is amber for a miss" if series.first_tokens else ""
        legend = fitted(self.line_width, "a column for each prompt, oldest first.", colours)
        self.label(f"The last {count(len(series.rates), 'prompt')}", legend)
        return len(self.lines)

    def _plots(self, series: Series) -> list[_Plot]:
        palette, times = self.palette, [ms for ms, _ in series.first_tokens]
        slowest, estimate = max(times, default=0) or 1, "" if self.state.source.requests else "≈ "
        kinds = [palette.hit if hit else palette.computed for _, hit in series.first_tokens]
        plots = (
            _Plot(f"{estimate}hit rate", "100%", series.rates, [palette.hit] * len(series.rates)),
            _Plot("pool filled", "100%", series.occupancy, [palette.cached] * len(series.occupancy)),
            _Plot("TTFT", milliseconds(slowest), [ms / slowest for ms in times], kinds),
        )
        return [plot for plot in plots if plot.shares]


class WholeRun(Panel):
    """The hit rate over the whole run, with the place where each finding began. A click goes there."""

    PLACEHOLDER = "The plot begins with the first prompt."
    history = RunHistory()
    # By column, the request at which the finding marked there began.
    marks: dict[int, int]

    def measure(self) -> int:
        state, palette, width = self.state, self.palette, max(self.line_width - _AXIS_WIDTH - 1, 1)
        height = self.page - 2 if self.is_full_screen else min(max((self.screen.size.height - 18) // 4, 2), 5)
        self.fit(height + 2)
        # A lesson must not show what comes after its step.
        is_whole = not state.scope and state.time.horizon is None
        self.history = state.watched.run if is_whole else RunHistory.of(state.prompts_in_scope.values())
        legend = "▲1: finding 1 begins here. Click to go there" if state.ranking.findings else ""
        self.label("Hit rate over the whole run", legend)
        self.lines, self.marks, requests = [], {}, self.history.requests
        if not requests:
            return 0
        for row, glyphs in enumerate(columns(self.history.rates(width), height)):
            scale = "100%" if not row else "0" if row == height - 1 else ""
            self.lines.append(Text.assemble((f"{scale:>{_AXIS_WIDTH - 1}}│", palette.muted), (glyphs, palette.hit)))
        first, last = f"prompt #{requests[0]}", f"#{requests[-1]}"
        self.lines += [
            self._marks(width),
            Text(" " * _AXIS_WIDTH + first + last.rjust(width - len(first)), palette.muted),
        ]
        return len(self.lines)

    def _marks(self, width: int) -> Text:
        began: dict[int, list[tuple[int, int]]] = {}
        for number, finding in enumerate(self.state.ranking.findings[:_MOST_MARKS], 1):
            if finding.onset and (column := self.history.column_of(finding.onset.request.index, width)) is not None:
                began.setdefault(column, []).append((number, finding.onset.request.index))
        line, left = "", sum(map(len, began.values()))
        for column, found in sorted(began.items()):
            for number, request in found:
                # Marks that would meet stand side by side.
                at, left = max(min(column, width - 2 * left), len(line)), left - 1
                line = f"{line:<{at}}▲{number}"
                self.marks |= dict.fromkeys((at, at + 1), request)
        return Text(" " * _AXIS_WIDTH + line, self.palette.miss)

    async def on_click(self, event: events.Click) -> None:
        width = self.line_width - _AXIS_WIDTH - 1
        if (at := self.row_at(event)) and 0 <= (column := at[1] - _AXIS_WIDTH) < width:
            on_mark = self.marks.get(column) if at[0] == len(self.lines) - 2 else None
            request = self.history.request_at(column, width) if on_mark is None else on_mark
            await self.run_action(f"screen.go_to({request}, True)")
