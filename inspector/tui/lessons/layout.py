"""The dashboard's panels under a card: those that the lesson teaches from, and others only where there is room."""

from inspector.lessons.lesson import Subject
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.layout import Layout
from inspector.tui.widgets.panel import Panel

# The heights of screen from which two panels fit above each other under a card, and from which all of them do.
_ROOM_FOR_TWO, _ROOM_FOR_ALL = 28, 40


class LessonLayout(Layout):
    def __init__(self, state: DashboardState, subject: Subject) -> None:
        super().__init__(state)
        self._subject = subject

    def _shown(self) -> set[Panel]:
        shown, state, height = super()._shown(), self._state, self.screen.size.height
        if state.full_screen or state.mode not in ("cache", "tree") or height >= _ROOM_FOR_ALL:
            return shown
        main, has_room = self.main[state.mode], height >= _ROOM_FOR_TWO
        if state.mode == "tree":
            return {main} if state.lesson_lock else shown & {main, self.detail}
        if not state.lesson_lock or self._subject is Subject.PICTURE:
            return {main, self.detail, self.map, self.lru}
        if self._subject is Subject.BLOCK_MAP:
            return {main, self.map, self.lru, *(self.detail,) * has_room}
        if self._subject is Subject.EVICTION_ORDER:
            return {main, self.lru, *(self.map,) * has_room}
        return {main, self.map, self.lru}
