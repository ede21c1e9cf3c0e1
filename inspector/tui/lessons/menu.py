"""The list of lessons. The model loads behind it."""

from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from inspector.lessons.course import Course
from inspector.lessons.lesson import Lesson
from inspector.lessons.table import LESSONS
from inspector.runtime.wording import visible


@dataclass
class GoTo(Message):
    """Asks the application for a lesson, or with None for the menu."""

    origin: Screen[None]
    lesson: Lesson | None


class Menu(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q", "app.quit"), Binding("T", "app.switch_theme")]

    def __init__(self, course: Course, selected: Lesson | None) -> None:
        super().__init__()
        self._course, self._selected = course, list(LESSONS).index(selected.name) if selected else 0

    def compose(self) -> ComposeResult:
        rows = (
            Text.assemble((f"{n:>2}  {lesson.name:<16}", "bold"), lesson.title)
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
        # While it closes, they are the chosen lesson's.
        if self not in self.app.screen_stack:
            return
        self._course.receive()
        if failure := self._course.failure:
            self.query_one(Static).update(visible(failure))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(GoTo(self, LESSONS[str(event.option.id)]))
