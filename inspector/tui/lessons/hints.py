"""The line of keys under a lesson."""

from collections.abc import Callable

from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.hints import PAUSE, Hint, Hints


class LessonHints(Hints):
    def __init__(self, state: DashboardState, own: Callable[[], list[Hint]]) -> None:
        super().__init__(state)
        self._own = own

    def _stepping_hints(self) -> list[Hint]:
        """A lesson's arrow keys move between cards, not through time."""
        return [("←", "back", "backward"), ("i", "type", "type"), ("r", "resend", "resend"), ("e", "edit", "edit")]

    def _hints(self) -> list[Hint]:
        if self.state.mode == "cache" or self.state.lesson_lock:
            return self._own()
        # Another view of the dashboard keeps its own keys, except space, which goes on with the lesson.
        return [hint for hint in super()._hints() if hint != PAUSE]
