"""The dashboard under a lesson's card."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from inspector.lessons.course import Course
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.widgets.card import Card

# With less than this, the events make way for the panels that lessons point at.
_TALL = 40


class LessonScreen(Dashboard):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,space,enter", "forward"),
        Binding("left,backspace", "backward"),
        # What a presenter's clicker sends.
        Binding("pagedown", "forward", priority=True),
        Binding("pageup", "backward", priority=True),
    ]

    def __init__(self, course: Course) -> None:
        super().__init__(course.sender.fleet, course.sender)
        self._course = course
        self.card = Card(self.state, course)
        self.hints.lesson = [("→", "next", "forward"), ("←", "back", "backward")]

    def compose(self) -> ComposeResult:
        header, *rest = super().compose()
        yield from (header, self.card, *rest)

    def on_mount(self) -> None:
        self._go(0, asked=False)

    def on_resize(self) -> None:
        self.set_class(self.size.height < _TALL, "-short")

    def draw(self) -> None:
        self._advance()
        super().draw()

    def action_forward(self) -> None:
        card = self.card
        if card.step == len(self._course.lesson.steps):
            self.hints.say("That was the last step. Press q for the next lesson, or to quit.")
        elif card.answered:
            self._go(card.step + 1, asked=False)
        elif card.asked:
            # A second press skips the playing.
            self._go(card.step, asked=True)
        else:
            card.asked, self.state.selection.following = True, True
            self.sync()

    def action_pause(self) -> None:
        """Through the palette. The live view is ahead of the lesson."""
        if self.state.time.horizon is None:
            super().action_pause()

    def action_backward(self) -> None:
        card = self.card
        self._go(card.step, asked=False) if card.asked else self._go(max(card.step - 1, 0), asked=card.step > 0)

    def _go(self, step: int, *, asked: bool) -> None:
        state, card, positions = self.state, self.card, self._course.positions
        card.step, card.asked, card.answered = step, asked, False
        over = step == len(self._course.lesson.steps)
        state.lesson.locked = None if over else "The engine is the lesson's for now. Your turn comes at its end."
        state.lesson.explains = over or self._course.lesson.shows_causes
        state.time.horizon = None if over else positions[step] if step < len(positions) else state.session.timeline.end
        self.set_class(not over, "-listening")
        self._open("cache")
        if asked and step < len(self._course.results):
            self._answer()
        else:
            state.follow()

    def _advance(self) -> None:
        state, card, course = self.state, self.card, self._course
        if card.answered or card.step == len(course.lesson.steps):
            return
        if not card.asked:
            # The model has loaded behind the first card.
            if state.view.info is None:
                state.time.horizon = course.positions[0] if course.positions else state.session.timeline.end
                state.follow()
            return
        end = course.positions[card.step + 1] if card.step < len(course.results) else None
        if end is not None and state.view.position >= end:
            self._answer()
        elif course.positions:
            state.time.playing, state.time.horizon = True, end or state.session.timeline.end

    def _answer(self) -> None:
        state, result = self.state, self._course.results[self.card.step]
        self.card.answered = True
        state.time.horizon = self._course.positions[self.card.step + 1]
        state.travel(state.time.horizon)
        self._open(result.view)
        if result.prompt is not None:
            state.select_prompt(result.prompt)
        if result.block is not None:
            state.select_block(result.block)
