"""Hit rate, pool use and first-token time, with a column for each of the latest prompts."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.style import Style
from rich.text import Text

from inspector.runtime.wording import count, milliseconds
from inspector.tui.bars import columns
from inspector.tui.legend import fitted
from inspector.tui.widgets.panel import Panel
from inspector.view.series import Series


class _Plot(NamedTuple):
    caption: str
    # What its full height stands for.
    top: str
    shares: Sequence[float]
    styles: Sequence[Style]


class Plots(Panel):
    lines: Sequence[Text] = ()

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
        legend = fitted(
            self.line_width,
            "a column for each prompt, oldest first.",
            "TTFT is amber for a miss" * bool(series.first_tokens),
        )
        self.label(f"The last {count(len(series.rates), 'prompt')}", legend)
        return len(self.lines)

    def _plots(self, series: Series) -> list[_Plot]:
        palette, times = self.palette, [ms for ms, _ in series.first_tokens]
        slowest, estimate = max(times, default=0) or 1, "≈ " * (not self.state.source.requests)
        kinds = [palette.hit if hit else palette.computed for _, hit in series.first_tokens]
        plots = (
            _Plot(f"{estimate}hit rate", "100%", series.rates, [palette.hit] * len(series.rates)),
            _Plot("pool filled", "100%", series.occupancy, [palette.cached] * len(series.occupancy)),
            _Plot("TTFT", milliseconds(slowest), [ms / slowest for ms in times], kinds),
        )
        return [plot for plot in plots if plot.shares]

    def placeholder(self) -> Text:
        return Text("The plots begin with the first prompt.", self.palette.muted)

    def row(self, index: int) -> Text:
        return self.lines[index]
