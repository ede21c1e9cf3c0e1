"""Hit rate, occupancy and first-token time, with a column for each of the latest prompts."""

from collections.abc import Sequence

from rich.style import Style
from rich.text import Text

from inspector.tui.bars import columns
from inspector.tui.widgets.panel import Panel
from inspector.view.series import Series
from inspector.wording import milliseconds


class Plots(Panel, can_focus=False):
    lines: Sequence[Text] = ()

    def measure(self) -> int:
        palette, width = self.palette, max(self.line_width // 3 - 2, 4)
        height = min(max((self.screen.size.height - 14) // 4, 2), 8)
        self.fit(height + 1)
        series = Series.of(self.state.view, width)
        times = [ms for ms, _ in series.first_tokens]
        slowest = max(times, default=0) or 1
        kinds = [palette.hit if hit else palette.computed for _, hit in series.first_tokens]
        plots: list[tuple[str, Sequence[float], Sequence[Style]]] = [
            (
                "≈ " * (not self.state.source.requests) + "hit rate, to 100%",
                series.rates,
                [palette.hit] * width,
            ),
            ("occupancy, to 100%" if series.occupancy else "", series.occupancy, [palette.cached] * width),
            (f"first token, to {milliseconds(slowest)}" if times else "", [ms / slowest for ms in times], kinds),
        ]
        self.lines = [Text() for _ in range(height + 1)] if series.rates else []
        for title, shares, styles in plots if series.rates else ():
            self.lines[0].append(f" {title[:width]:<{width}} ", palette.muted)
            for line, glyphs in zip(self.lines[1:], columns(shares, height), strict=True):
                line.append(" ").append_tokens(zip(glyphs, styles, strict=False)).append(
                    " " * (width + 1 - len(glyphs))
                )
        self.label("The latest prompts, a column each")
        return len(self.lines)

    def placeholder(self) -> Text:
        return Text("The plots begin with the first prompt.", self.palette.muted)

    def row(self, index: int) -> Text:
        return self.lines[index]
