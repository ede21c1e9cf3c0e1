"""The application of `demo`: the menu and the lessons, on one engine process."""

import threading

from textual.await_complete import AwaitComplete
from textual.screen import ModalScreen, Screen

from inspector.lessons.course import Course
from inspector.lessons.lesson import Lesson
from inspector.sources.monitor import Monitor
from inspector.tui.app import InspectorApp
from inspector.tui.lessons.menu import GoTo, Menu
from inspector.tui.screens.lesson import LessonScreen


class CourseApp(InspectorApp):
    def __init__(self, course: Course, first: Lesson | None, theme: str = "dark") -> None:
        """With no `first` lesson, it opens on the menu."""
        # Each lesson's screen has a fleet of its own.
        super().__init__(Monitor(course.encoder, decodes=True), None, theme)
        self._course, self._lesson = course, first

    def get_default_screen(self) -> Screen[None]:  # type: ignore[override]
        """An empty screen that is never seen, as Textual can only switch screens that lie above the default one."""
        return Screen()

    def on_mount(self) -> None:
        self.push_screen(self._screen_for(self._lesson))

    def on_ready(self) -> None:
        # Not a Textual worker: quitting would wait for its download.
        threading.Thread(target=self._course.start, daemon=True).start()

    async def on_go_to(self, message: GoTo) -> None:
        # Of two keys that arrive together, the second may be for a screen that has gone.
        if message.origin is self.screen:
            await self.switch_screen(self._screen_for(message.lesson))

    def pop_screen(self) -> AwaitComplete:
        # Two keys that arrive together can both close one dialog.
        return super().pop_screen() if isinstance(self.screen, ModalScreen) else AwaitComplete()

    def _screen_for(self, lesson: Lesson | None) -> Screen[None]:
        self._lesson = lesson or self._lesson
        return LessonScreen(self._course.open(lesson)) if lesson else Menu(self._course, self._lesson)
