"""A lesson's words: what is about to happen, the question, and then what was measured."""

from collections.abc import Iterator, Sequence

from rich.style import Style
from rich.text import Text

from inspector.lessons.layout import table_lines
from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import heading, lesson_after
from inspector.runtime.wording import loading_text
from inspector.tui.cells import wrap
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import Panel

# On a screen of this height it keeps so many lines, so that the panels below hold still from step to step.
_TALL, _LINES = 30, 7


class Card(Panel, can_focus=False):
    lines: Sequence[Text] = ()

    def __init__(self, state: DashboardState, progress: LessonProgress) -> None:
        super().__init__(state, "card")
        self._progress = progress
        self.step = 0
        # Whether the learner has asked for the result, and whether the panels have got there.
        self.asked = self.answered = False

    @property
    def is_last(self) -> bool:
        """Whether it is the card after the steps, with the exercise."""
        return self.step == len(self._progress.lesson.steps)

    def measure(self) -> int:
        lesson, width = self._progress.lesson, max(self.line_width - 2, 8)
        self.lines = [
            Text.assemble(" ", line)
            for text, wraps in self._texts(width)
            for line in (wrap(text, width, self.app.console) if wraps else [text])
        ]
        self.fit(max(len(self.lines), _LINES if self.screen.size.height >= _TALL and not self.is_last else 1))
        place = "your turn" if self.is_last else f"step {self.step + 1} of {len(lesson.steps)}"
        self.label(f"{heading(lesson)} · {place}", self._next())
        return len(self.lines)

    def _texts(self, width: int) -> Iterator[tuple[Text, bool]]:
        """The card's paragraphs, each with whether it may be wrapped."""
        lesson, palette = self._progress.lesson, self.palette
        if self.is_last:
            yield Text(lesson.exercise), True
            return
        step = lesson.steps[self.step]
        if not self.answered:
            yield Text(step.text), True
            if self.screen.size.height >= _TALL:
                yield Text(), True
            yield (
                Text.assemble(("Predict: ", palette.accent + Style(bold=True)), (step.question, Style(bold=True))),
                True,
            )
            return
        result = self._progress.results[self.step]
        yield Text(step.question, palette.muted), True
        for number, line in enumerate(table_lines(result.table, width - 2)):
            yield Text.assemble(("  " + line, palette.cached if number else palette.muted)), False
        yield Text(result.text, Style(bold=True)), True

    def _next(self) -> str:
        live = self.state.watched.timeline.live
        if live.failure:
            return ""
        if self.is_last:
            following = lesson_after(self._progress.lesson)
            return f"→ {heading(following)}" if following else "The course ends here. → lists the lessons"
        if live.info is None:
            return loading_text(live.loading) + "…"
        return "→ next" if self.answered else "running…" if self.asked else "→ run it"

    def row(self, index: int) -> Text:
        return self.lines[index]
