"""The application of `demo`: the menu and the lessons, on one engine process."""

import threading
from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from inspector.lessons.course import Course
from inspector.lessons.lesson import Lesson
from inspector.lessons.table import LESSONS, number_of
from inspector.runtime.wording import visible
from inspector.sources.monitor import Monitor
from inspector.tui.app import InspectorApp
from inspector.tui.screens.lesson import GoTo, LessonScreen


class Menu(Screen[None]):
    """The list of lessons. The model loads while it is open."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("q", "app.quit"), Binding("T", "app.switch_theme")]

    def __init__(self, course: Course, selected: Lesson | None) -> None:
        super().__init__()
        self._course, self._selected = course, number_of(selected) if selected else 0

    def compose(self) -> ComposeResult:
        rows = (
            Text.assemble(
                (f"{n:>2}  {lesson.name:<16}", "bold"), f"{lesson.title:<48}", (f"{lesson.minutes:>2} min", "dim")
            )
            for n, lesson in enumerate(LESSONS.values())
        )
        options = OptionList(*map(Option, rows, LESSONS))
        options.border_title = "How a prefix cache works"
        options.border_subtitle = "↑ ↓ choose · enter begins · q quits"
        options.highlighted = self._selected
        yield options
        yield Static("Each lesson leads on to the next. In a lesson, L comes back to this list.", markup=False)

    def on_mount(self) -> None:
        self.set_interval(0.2, self._listen)

    def _listen(self) -> None:
        """Nobody else reads the engine's events now. Left to pile up, some would be dropped."""
        # While the menu closes, the events belong to the chosen lesson.
        if self not in self.app.screen_stack:
            return
        self._course.receive()
        if failure := self._course.failure:
            self.query_one(Static).update(visible(failure))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(GoTo(self, LESSONS[str(event.option.id)]))


class CourseApp(InspectorApp):
    def __init__(self, course: Course, chosen: Sequence[Lesson], theme: str = "dark") -> None:
        """With no lesson `chosen`, it opens on the menu. With one, the course goes on from there."""
        # Each lesson's screen has its own Monitor, so this one stays empty.
        super().__init__(Monitor(course.encoder, decodes=True), None, theme)
        self._course, self._lesson = course, chosen[0] if chosen else None
        self._order = list(chosen if len(chosen) > 1 else LESSONS.values())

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

    def _screen_for(self, lesson: Lesson | None) -> Screen[None]:
        self._lesson = lesson or self._lesson
        if lesson is None:
            # From the menu on, it is the whole course.
            self._order = list(LESSONS.values())
            return Menu(self._course, self._lesson)
        later = self._order[self._order.index(lesson) + 1 :]
        return LessonScreen(self._course.open(lesson), later[0] if later else None)
