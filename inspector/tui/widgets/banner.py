"""The lines under the header: what is wrong with the picture or its source, and what to do next."""

from collections.abc import Iterable, Iterator

from rich.text import Text
from textual.timer import Timer

from inspector.runtime.wording import visible
from inspector.tui.cells import wrap
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.lines import Lines

_MOST_LINES = 11
_WARNING_SECONDS = 8


class Banner(Lines):
    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "banner")
        self.styles.height = 0
        # An ordered set. Only the first is shown, so that many leave room for the panels.
        self._warnings: dict[str, None] = {}
        self._expiry: Timer | None = None

    def warn(self, warnings: Iterable[str]) -> None:
        self._warnings |= dict.fromkeys(warnings)
        if self._warnings and not self._expiry:
            self._expiry = self.set_timer(_WARNING_SECONDS, self.next_warning)
        self.sync()

    def next_warning(self) -> None:
        if self._expiry:
            self._expiry.stop()
            self._expiry = None
            del self._warnings[next(iter(self._warnings))]
            self.warn(())

    def lines(self, width: int) -> list[Text]:
        return [line for text in self._texts() for line in wrap(text, width, self.app.console)][:_MOST_LINES]

    def _texts(self) -> Iterator[Text]:
        state, palette = self.state, self.palette
        if self.screen.size.width < 80 or self.screen.size.height < 24:
            yield Text("Make the terminal 80x24 or larger to see everything.", palette.computed)
        if failure := state.watched.timeline.live.failure:
            back = "You can still step back with ←; " if state.watched.timeline.live.num_prompts else ""
            yield Text(f"{visible(failure)} {back}q quits.", palette.miss)
        troubles = list(filter(None, (feed.trouble() for feed in state.monitor.feeds)))
        # The advice that follows is the same for each.
        firsts = [trouble.partition("\n")[0] for trouble in troubles]
        firsts[2:] = [f"And {len(firsts) - 2} more sources."] if len(firsts) > 3 else firsts[2:]
        for line in [*firsts, *dict.fromkeys(line for trouble in troubles for line in trouble.splitlines()[1:])]:
            yield Text(visible(line), palette.computed)
        if state.view.incomplete and state.mode != "fleet":
            way_out = " A server's replay socket fills such gaps: pass --replay." * (
                not state.source.requests and not state.monitor.is_recording
            )
            yield Text(f"Partial picture. {visible(state.view.incomplete)}{way_out}", palette.computed)
        if warning := next(iter(self._warnings), None):
            more = len(self._warnings) - 1
            key = f" (esc: {more} more)" if more else " (esc closes)"
            yield Text.assemble((visible(warning), palette.computed), (key, palette.muted))
