"""A lesson's screen: its card, over its picture or the dashboard's panels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

from inspector.lessons.lesson import Lesson, Subject
from inspector.lessons.picture import Picture
from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import lesson_after
from inspector.tui.keys import KEYS, Key, bindings, overriding
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.hints import PAUSE, Hint, Hints
from inspector.tui.widgets.layout import Layout
from inspector.tui.widgets.lesson import LessonCard, PicturePanel, picture_of_selection
from inspector.tui.widgets.panel import Panel

# The heights of screen from which two panels fit above each other under a card, and from which all of them do.
_ROOM_FOR_TWO, _ROOM_FOR_ALL = 28, 40
# On a lower screen, the history bar makes way for the panels.
_TALL = 40
_LESSON_KEYS = (
    Key("right,space,enter", "forward", "Lesson", "run the step, or go on", "Run the step, or go on"),
    Key("left,backspace", "backward", "Lesson", "back one card", "Go back one card"),
    Key("pagedown", "forward", "Lesson", "go on, from a clicker"),
    Key("pageup", "backward", "Lesson", "back, from a clicker"),
    Key("P", "picture", "Lesson", "the picture, or the panels", "Switch between the picture and the panels"),
    Key("L", "menu", "Lesson", "the list of lessons", "List the lessons"),
)


class LessonHints(Hints):
    def __init__(self, state: DashboardState, lesson_hints: Callable[[], list[Hint]]) -> None:
        super().__init__(state)
        self._lesson_hints = lesson_hints

    def _stepping_hints(self) -> list[Hint]:
        """A lesson's arrow keys move between cards, not through time."""
        return [("←", "back", "backward"), ("i", "type", "type"), ("r", "resend", "resend"), ("e", "edit", "edit")]

    def _hints(self) -> list[Hint]:
        if self.state.mode == "cache" or self.state.lesson_lock:
            return self._lesson_hints()
        # Another view of the dashboard keeps its own keys, except space, which goes on with the lesson.
        return [hint for hint in super()._hints() if hint != PAUSE]


class LessonLayout(Layout):
    """Shows the panels that the lesson teaches from, and the others only where there is room."""

    def __init__(self, state: DashboardState, subject: Subject) -> None:
        super().__init__(state)
        self._subject = subject

    def _visible(self) -> set[Panel]:
        panels, state, height = super()._visible(), self._state, self.screen.size.height
        if state.full_screen or state.mode not in ("cache", "tree") or height >= _ROOM_FOR_ALL:
            return panels
        main, has_room = self.main[state.mode], height >= _ROOM_FOR_TWO
        if state.mode == "tree":
            return {main} if state.lesson_lock else panels & {main, self.detail}
        if not state.lesson_lock or self._subject is Subject.PICTURE:
            return {main, self.detail, self.map, self.lru}
        if self._subject is Subject.BLOCK_MAP and has_room:
            return {main, self.detail, self.map, self.lru}
        if self._subject is Subject.EVICTION_ORDER and not has_room:
            return {main, self.lru}
        return {main, self.map, self.lru}


@dataclass
class GoTo(Message):
    """Asks the application for a lesson, or with None for the menu."""

    origin: Screen[None]
    lesson: Lesson | None


class LessonScreen(Dashboard):
    KEYS: ClassVar[tuple[Key, ...]] = overriding(_LESSON_KEYS, KEYS)
    BINDINGS: ClassVar[list[BindingType]] = [
        *bindings(key for key in KEYS if not key.keys.startswith("page")),
        # The panel that has the focus would take a clicker's keys to scroll.
        *(Binding(key.keys, key.action, priority=True) for key in KEYS if key.keys.startswith("page")),
    ]

    def __init__(self, progress: LessonProgress) -> None:
        super().__init__(progress.sender.monitor, progress.sender)
        self._progress, self._lesson = progress, progress.lesson
        self.card = LessonCard(self.state, progress)
        self._picture_panel = PicturePanel(self.state, self._picture, is_replay=bool(self._lesson.replays))
        self._wants_picture = False
        self._layout = LessonLayout(self.state, self._lesson.subject)
        self.hints = LessonHints(self.state, self._hints)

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
        selecting = [] if self._shows_picture else [("↑↓", "select", "")]
        if self.card.is_last:
            sending = [("e", "edit", "edit"), ("r", "resend", "resend"), ("i", "type", "type")]
            return [hints[0], *sending, switch, menu, hints[1], *selecting]
        stepping = [] if self._shows_picture else [(", and .", "step events", "")]
        return [*hints, switch, menu, *selecting, *stepping]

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
        end = state.timeline.end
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
            # The model loads while the first card is shown.
            if state.view.info is None:
                state.time.horizon = progress.positions[0] if progress.positions else state.timeline.end
                state.follow()
            # The picture to predict from comes with the step's result.
            self._picture_panel.sync()
            return
        end = progress.positions[card.step + 1] if card.step < len(progress.results) else None
        if end is not None and (state.view.position >= end or self._shows_picture):
            self._answer()
        elif progress.positions:
            state.time.playing, state.time.horizon = True, end or state.timeline.end

    def _answer(self) -> None:
        state, result = self.state, self._progress.results[self.card.step]
        self.card.answered = True
        state.time.horizon = self._progress.positions[self.card.step + 1]
        state.travel(state.time.horizon)
        if result.prompt is not None:
            state.select_prompt(result.prompt)
        if result.block is not None:
            state.select_block(result.block)
