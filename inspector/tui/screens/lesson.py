"""A lesson's card, over its picture or the dashboard's panels."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from inspector.lessons.lesson import Subject
from inspector.lessons.picture import Picture
from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import lesson_after
from inspector.tui.keys import KEYS, Key, bindings, overriding
from inspector.tui.lessons.hints import LessonHints
from inspector.tui.lessons.layout import LessonLayout
from inspector.tui.lessons.menu import GoTo
from inspector.tui.lessons.picture import PicturePanel, picture_of_selection
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.widgets.card import Card
from inspector.tui.widgets.hints import Hint

# On a lower screen, the history bar makes way for the panels.
_TALL = 40
_OWN_KEYS = (
    Key("right,space,enter", "forward", "Lesson", "run the step, or go on", "Run the step, or go on"),
    Key("left,backspace", "backward", "Lesson", "back one card", "Go back one card"),
    Key("pagedown", "forward", "Lesson", "go on, from a clicker"),
    Key("pageup", "backward", "Lesson", "back, from a clicker"),
    Key("P", "picture", "Lesson", "the picture, or the panels", "Switch between the picture and the panels"),
    Key("L", "menu", "Lesson", "the list of lessons", "List the lessons"),
)


class LessonScreen(Dashboard):
    KEYS: ClassVar[tuple[Key, ...]] = overriding(_OWN_KEYS, KEYS)
    BINDINGS: ClassVar[list[BindingType]] = [
        *bindings(key for key in KEYS if not key.keys.startswith("page")),
        # The panel that has the focus would take a clicker's keys to scroll.
        *(Binding(key.keys, key.action, priority=True) for key in KEYS if key.keys.startswith("page")),
    ]

    def __init__(self, progress: LessonProgress) -> None:
        super().__init__(progress.sender.monitor, progress.sender)
        self._progress, self._lesson = progress, progress.lesson
        self.card = Card(self.state, progress)
        self._picture_panel = PicturePanel(self.state, self._picture, is_replay=bool(self._lesson.replays))
        self._wants_picture = False
        self._layout = LessonLayout(self.state, self._lesson.subject)
        self.hints = LessonHints(self.state, self._hints)
        self._lines = (*self._lines[:-1], self.hints)

    def compose(self) -> ComposeResult:
        header, *rest = super().compose()
        rest.insert(rest.index(self._layout), self._picture_panel)
        yield from (header, self.card, *rest)

    def on_mount(self) -> None:
        self._go(0, asked=False)

    def on_resize(self) -> None:
        self.set_class(self.size.height < _TALL, "-short")

    def before_draw(self) -> None:
        self._advance()
        super().before_draw()

    def sync(self, *, panels: bool = True) -> None:
        self.set_class(self._shows_picture, "-picture")
        super().sync(panels=panels)

    @property
    def _shows_picture(self) -> bool:
        return self._wants_picture and self.state.mode == "cache" and not self.state.full_screen

    def _picture(self) -> Picture | None:
        card, results = self.card, self._progress.results
        if card.is_last and results[-1].picture and self.state.selection.prompt_id == results[-1].prompt:
            # It stays until the learner selects or sends another prompt.
            return results[-1].picture
        if card.is_last or self._lesson.subject is not Subject.PICTURE:
            return picture_of_selection(self.state)
        picture = results[card.step].picture if card.step < len(results) else None
        return picture.unanswered() if picture and not card.answered else picture

    def _hints(self) -> list[Hint]:
        """Most important first, as a narrow screen drops the last."""
        onward = "next lesson" if self.card.is_last and lesson_after(self._lesson) else "go on"
        hints = [("→", onward, "forward"), ("←", "back", "backward")]
        menu = ("L", "lessons", "menu")
        if self._lesson.replays:
            return [*hints, menu]
        switch = ("P", "show the dashboard" if self._shows_picture else "show the picture", "picture")
        selecting = [("↑↓", "select", "")] * (not self._shows_picture)
        if self.card.is_last:
            sending = [("e", "edit", "edit"), ("r", "resend", "resend"), ("i", "type", "type")]
            return [hints[0], *sending, switch, menu, hints[1], *selecting]
        return [*hints, switch, menu, *selecting, *[(", and .", "step events", "")] * (not self._shows_picture)]

    def action_forward(self) -> None:
        card = self.card
        if card.is_last:
            self.post_message(GoTo(self, lesson_after(self._lesson)))
        elif card.answered:
            self._go(card.step + 1, asked=False)
        elif card.asked or self._shows_picture:
            # A second press skips the playing, and a picture has nothing to play.
            self._go(card.step, asked=True)
        else:
            card.asked, self.state.selection.following = True, True
            self.sync()

    def action_backward(self) -> None:
        card = self.card
        if card.asked:
            self._go(card.step, asked=False)
        else:
            self._go(max(card.step - 1, 0), asked=card.step > 0)

    def action_menu(self) -> None:
        self.post_message(GoTo(self, None))

    def action_picture(self) -> None:
        if self._lesson.replays:
            self.hints.say("This lesson is a replay, so the engine's panels are empty.", refusal=True)
        else:
            self._wants_picture = not self._shows_picture
            self._open("cache")

    def action_full_screen(self) -> None:
        """The picture has all the room already."""
        if not self._shows_picture:
            super().action_full_screen()

    def _go(self, step: int, *, asked: bool) -> None:
        """Shows a step's card: its question, or if `asked` its answer, as soon as there is one."""
        state, card, lesson, positions = self.state, self.card, self._lesson, self._progress.positions
        if step != card.step or not positions:
            card.step = step
            self._wants_picture = lesson.ends_on_picture if card.is_last else lesson.subject is Subject.PICTURE
        card.asked, card.answered = asked, False
        if lesson.replays:
            state.lesson_lock = "This lesson is a replay, so there is no engine to send a prompt to."
        else:
            state.lesson_lock = None if card.is_last else "You can send prompts once the lesson's steps are done."
        end = state.watched.timeline.end
        state.time.horizon = None if card.is_last else positions[step] if step < len(positions) else end
        self.set_class(bool(state.lesson_lock), "-listening")
        self._open("tree" if lesson.subject is Subject.TREE and not card.is_last else "cache")
        if asked and step < len(self._progress.results):
            self._answer()
        else:
            state.follow()

    def _advance(self) -> None:
        """Plays the step that was asked for as its events come, and shows its answer at their end."""
        state, card, progress = self.state, self.card, self._progress
        if card.answered or card.is_last:
            return
        if not card.asked:
            # The model has loaded behind the first card.
            if state.view.info is None:
                state.time.horizon = progress.positions[0] if progress.positions else state.watched.timeline.end
                state.follow()
            # The picture to predict from comes with the step's result.
            self._picture_panel.sync()
            return
        end = progress.positions[card.step + 1] if card.step < len(progress.results) else None
        if end is not None and (state.view.position >= end or self._shows_picture):
            self._answer()
        elif progress.positions:
            state.time.playing, state.time.horizon = True, end or state.watched.timeline.end

    def _answer(self) -> None:
        state, result = self.state, self._progress.results[self.card.step]
        self.card.answered = True
        state.time.horizon = self._progress.positions[self.card.step + 1]
        state.travel(state.time.horizon)
        if result.prompt is not None:
            state.select_prompt(result.prompt)
        if result.block is not None:
            state.select_block(result.block)
