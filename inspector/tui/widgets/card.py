"""A lesson's words: what is about to happen, the question, and then what was measured."""

from collections.abc import Iterator, Sequence

from rich.style import Style
from rich.text import Text

from inspector.lessons.course import Course
from inspector.lessons.layout import table_lines
from inspector.tui.cells import wrap
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import Panel
from inspector.wording import loading_text

# It keeps one height, so that the panels below hold still from step to step.
_LINES = 7


class Card(Panel, can_focus=False):
    lines: Sequence[Text] = ()

    def __init__(self, state: DashboardState, course: Course) -> None:
        super().__init__(state, "card")
        self._course = course
        self.step = 0
        # Whether the learner has asked for the result, and whether the panels have got there.
        self.asked = self.answered = False

    def measure(self) -> int:
        lesson, width = self._course.lesson, max(self.line_width - 2, 8)
        self.lines = [
            Text.assemble(" ", line)
            for text, wraps in self._texts()
            for line in (wrap(text, width, self.app.console) if wraps else [text])
        ]
        self.fit(max(len(self.lines), _LINES if self.step < len(lesson.steps) else 1))
        place = f"step {self.step + 1} of {len(lesson.steps)}" if self.step < len(lesson.steps) else "your turn"
        self.label(f"{lesson.title} · {place}", self._next())
        return len(self.lines)

    def _texts(self) -> Iterator[tuple[Text, bool]]:
        course, palette = self._course, self.palette
        if self.step == len(course.lesson.steps):
            yield (
                Text(f"{course.lesson.exercise} To type a prompt, press i; tab sets its tenant, esc leaves."),
                True,
            )
            return
        step = course.lesson.steps[self.step]
        if not self.answered:
            yield Text(step.text), True
            yield Text(), True
            yield (
                Text.assemble(("Predict: ", palette.accent + Style(bold=True)), (step.question, Style(bold=True))),
                True,
            )
            return
        result = course.results[self.step]
        yield Text(step.question, palette.muted), True
        for number, line in enumerate(table_lines(result.table)):
            yield Text.assemble(("  " + line, palette.hit if number else palette.muted)), False
        yield Text(result.text, Style(bold=True)), True

    def _next(self) -> str:
        live = self.state.session.timeline.live
        if live.failure or self.step == len(self._course.lesson.steps):
            return ""
        if live.info is None:
            return loading_text(live.loading) + "…"
        return "→ next" if self.answered else "running…" if self.asked else "→ run it"

    def row(self, index: int) -> Text:
        return self.lines[index]
