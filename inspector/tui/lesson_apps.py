"""The applications of `demo`: the menu, and a lesson."""

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from inspector.lessons.course import Course
from inspector.lessons.table import LESSONS
from inspector.tui.app import InspectorApp
from inspector.tui.palette import THEMES
from inspector.tui.screens.lesson import LessonScreen


class LessonApp(InspectorApp):
    def __init__(self, course: Course, theme: str = "dark") -> None:
        self._course = course
        super().__init__(course.sender.fleet, course.sender, theme)

    def get_default_screen(self) -> LessonScreen:
        return LessonScreen(self._course)


class Menu(App[str]):
    """Exits with the name of the lesson that was chosen."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q,escape,ctrl+c", "quit")]
    CSS = """
    Screen { align: center middle; }
    OptionList { width: 76; max-width: 100%; height: auto; max-height: 100%; padding: 1 2; }
    OptionList, OptionList:focus { border: round $primary; border-title-style: bold; }
    """

    def __init__(self, theme: str, after: str | None = None) -> None:
        super().__init__()
        self.register_theme(THEMES[theme])
        self.theme = THEMES[theme].name
        self._first = (list(LESSONS).index(after) + 1) % len(LESSONS) if after else 0

    def compose(self) -> ComposeResult:
        rows = (
            Text.assemble((f"{n:>2}  {lesson.name:<16}", "bold"), lesson.title)
            for n, lesson in enumerate(LESSONS.values(), 1)
        )
        options = OptionList(*map(Option, rows, LESSONS))
        options.border_title, options.border_subtitle = (
            "How a prefix cache works",
            "↑ ↓ choose · enter begins · q quits",
        )
        options.highlighted = self._first
        yield options

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.exit(event.option.id)
