"""The line of keys under a lesson."""

from collections.abc import Callable

from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.hints import Hint, Hints


class LessonHints(Hints):
    def __init__(self, state: DashboardState, own: Callable[[], list[Hint]]) -> None:
        super().__init__(state)
        self._own = own
        self.lesson = [("→", "next", "forward"), ("←", "back", "backward")]

    def _hints(self) -> list[Hint]:
        """Another view of the dashboard keeps its own keys."""
        return self._own() if self.state.mode == "cache" or self.state.lesson.locked else super()._hints()
