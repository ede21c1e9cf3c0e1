"""A lesson's screen: its card, over its picture or the dashboard's panels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

from inspector.lessons.lesson import Lesson
from inspector.lessons.picture import Picture
from inspector.lessons.progress import LessonProgress
from inspector.tui.keys import KEYS, Key, bindings, overriding
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.hints import PAUSE, Hint, Hints
from inspector.tui.widgets.layout import Layout
from inspector.tui.widgets.lesson import LessonCard, PicturePanel, picture_of_selection
from inspector.tui.widgets.panel import Panel

# The heights of screen from which the block map fits under a picture, and all panels fit under a card.
_ROOM_FOR_MAP, _ROOM_FOR_ALL = 33, 40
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
    """Under a card there is room for fewer panels, and under a picture only for the block map."""

    def _visible(self) -> set[Panel]:
        panels, state = super()._visible(), self._state
        if self.screen.has_class("-picture"):
            return {self.map} if self.screen.has_class("-pool") else panels
        if state.full_screen or state.mode not in ("cache", "tree") or self.screen.size.height >= _ROOM_FOR_ALL:
            return panels
        return {self.main[state.mode], self.detail, *((self.map, self.lru) if state.mode == "cache" else ())}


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

    def __init__(self, progress: LessonProgress, following: Lesson | None) -> None:
        super().__init__(progress.sender.monitor, progress.sender)
        self._progress, self._lesson = progress, progress.lesson
        self.card = LessonCard(self.state, progress, following)
        self._picture_panel = PicturePanel(self.state, self._picture, is_replay=bool(self._lesson.replays))
        self._wants_picture = True
        self._layout = LessonLayout(self.state)
        self.hints = LessonHints(self.state, self._hints)

    def compose(self) -> ComposeResult:
        header, *rest = super().compose()
        rest.insert(rest.index(self._layout), self._picture_panel)
        yield from (header, self.card, *rest)

    def on_mount(self) -> None:
        self.show_step(0, asked=False)

    def on_resize(self) -> None:
        self.set_class(self.size.height < _ROOM_FOR_ALL, "-short")

    def before_draw(self) -> None:
        self._advance()
        super().before_draw()

    def sync(self, *, panels: bool = True) -> None:
        self.set_class(self._shows_picture, "-picture")
        self.set_class(self._shows_picture and self._shows_pool, "-pool")
        # With the focus, the map under a picture would take the arrow keys.
        self._layout.map.can_focus = not self._shows_picture
        super().sync(panels=panels)

    @property
    def _shows_picture(self) -> bool:
        return self._wants_picture and self.state.mode == "cache" and not self.state.full_screen

    @property
    def _shows_pool(self) -> bool:
        return not self._shows_picture or (self._lesson.shows_pool and self.size.height >= _ROOM_FOR_MAP)

    def _picture(self) -> Picture | None:
        card, results = self.card, self._progress.results
        if not card.is_last:
            return results[card.step].picture if card.answered else self._progress.question_picture(card.step)
        # The last picture stays until the learner selects or sends another prompt.
        is_untouched = self._lesson.replays or self.state.selection.prompt_id == results[-1].prompt
        return results[-1].picture if is_untouched else picture_of_selection(self.state)

    def _hints(self) -> list[Hint]:
        """Most important first, as a narrow screen drops the last."""
        onward = "next lesson" if self.card.is_last and self.card.following else "go on"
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
            self.post_message(GoTo(self, self.card.following))
        elif card.answered:
            self.show_step(card.step + 1, asked=False)
        elif card.asked or not self._shows_pool:
            # A second press skips the playing, and a picture has nothing to play.
            self.show_step(card.step, asked=True)
        else:
            card.asked, self.state.selection.following = True, True
            self.sync()

    def action_backward(self) -> None:
        card = self.card
        if card.asked:
            self.show_step(card.step, asked=False)
        else:
            self.show_step(max(card.step - 1, 0), asked=card.step > 0)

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

    def show_step(self, step: int, *, asked: bool) -> None:
        """Shows a step's card: its question, or if `asked` its answer, as soon as there is one."""
        state, card, lesson, positions = self.state, self.card, self._lesson, self._progress.positions
        if step != card.step:
            card.step = step
            self._wants_picture = lesson.ends_on_picture or not card.is_last
        card.asked, card.answered = asked, False
        if lesson.replays:
            state.lesson_lock = "This lesson is a replay, so there is no engine to send a prompt to."
        else:
            state.lesson_lock = None if card.is_last else "You can send prompts once the lesson's steps are done."
        end = state.timeline.end
        state.time.horizon = None if card.is_last else positions[step] if step < len(positions) else end
        self._open("cache")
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
            # The picture comes with the tokenizer, and may change with the step's result.
            self._picture_panel.sync()
            return
        end = progress.positions[card.step + 1] if card.step < len(progress.results) else None
        if end is not None and (state.view.position >= end or not self._shows_pool):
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
