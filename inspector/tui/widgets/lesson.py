"""The panels that only lessons have: the card with the words, and the picture of tokens, blocks and keys."""

from collections.abc import Callable, Iterator
from itertools import cycle

from rich.style import Style
from rich.text import Text

from inspector.lessons.drawing import Ink, draw, table_lines
from inspector.lessons.lesson import Lesson
from inspector.lessons.picture import Chain, Look, Picture, chain_of, picture_of
from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import heading
from inspector.runtime.wording import loading_text, visible
from inspector.tui.cells import wrap
from inspector.tui.palette import BOLD, Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import Panel
from inspector.view.attribution import keys_of
from inspector.view.prompts import PromptView

# On a screen of this height the card keeps this many lines, so that the panels below hold still from step to step.
_TALL, _LINES = 30, 7
# Wider than this, the blocks of a prompt are too far apart to be read as one text.
_WIDEST = 132


class LessonCard(Panel, can_focus=False):
    def __init__(self, state: DashboardState, progress: LessonProgress, following: Lesson | None) -> None:
        super().__init__(state, "card")
        self._progress, self.following = progress, following
        self.step = 0
        # Whether the learner has asked for the result, and whether the panels have got there.
        self.asked = self.answered = False

    @property
    def is_last(self) -> bool:
        """Whether it is the card after the steps, with the exercise."""
        return self.step == len(self._progress.lesson.steps)

    def measure(self) -> int:
        lesson, width = self._progress.lesson, max(self.line_width - 2, 8)
        self.lines = [Text.assemble(" ", line) for line in self._lines(width)]
        self.fit(max(len(self.lines), _LINES if self.screen.size.height >= _TALL and not self.is_last else 1))
        place = "your turn" if self.is_last else f"step {self.step + 1} of {len(lesson.steps)}"
        self.label(f"{heading(lesson)} · {place}", self._next())
        return len(self.lines)

    def _lines(self, width: int) -> Iterator[Text]:
        lesson, palette, console = self._progress.lesson, self.palette, self.app.console
        if self.is_last:
            parts = zip(lesson.exercise.split("`"), cycle((Style(), palette.cached)))
            yield from wrap(Text.assemble(*parts), width, console)
            return
        step = lesson.steps[self.step]
        if self.answered:
            result = self._progress.results[self.step]
            yield from wrap(Text(step.question, palette.muted), width, console)
            for number, line in enumerate(table_lines(result.table, width - 2)):
                yield Text.assemble(("  " + line, palette.cached if number else palette.muted))
            yield from wrap(Text(result.text, BOLD), width, console)
        else:
            yield from wrap(Text(step.text), width, console)
            if self.screen.size.height >= _TALL:
                yield Text()
            yield from wrap(Text.assemble(("Predict: ", palette.accent + BOLD), (step.question, BOLD)), width, console)

    def _next(self) -> str:
        live = self.state.timeline.live
        if live.failure:
            return ""
        if self.is_last:
            return f"→ {heading(self.following)}" if self.following else "The course ends here. → lists the lessons"
        if live.info is None:
            return loading_text(live.loading) + "…"
        return "→ next" if self.answered else "running…" if self.asked else "→ run it"


class PicturePanel(Panel, can_focus=False):
    def __init__(self, state: DashboardState, picture: Callable[[], Picture | None], *, is_replay: bool) -> None:
        super().__init__(state, "picture")
        self._picture, self._is_replay = picture, is_replay

    def measure(self) -> int:
        if (picture := self._picture()) is None:
            self.label("Picture")
            return 0
        width, styles = min(self.line_width - 2, _WIDEST), _styles(self.palette)
        lines = draw(picture, width, self.page)
        margin = " " * ((self.line_width - width) // 2)
        self.lines = [Text()] * ((self.page - len(lines)) // 2)
        self.lines += [Text.assemble(margin, *((text, styles[ink]) for text, ink in line)) for line in lines]
        has_differing = any(box.differing for chain in picture.chains for box in chain.boxes)
        title = f"{picture.title} (a replay, not the loaded model)" if self._is_replay else picture.title
        self.label(title, f"{picture.caption} · underlined: differs" if has_differing else picture.caption)
        return len(self.lines)

    def placeholder(self) -> Text | str:
        if (prompt := self.state.prompt) and prompt.message:
            return Text(f"\n{visible(prompt.message)}", self.palette.miss)
        if not self.state.watched.encoder.loaded:
            return "\nLoading the tokenizer, to draw the prompts…"
        return "\nThe picture shows here once there is a prompt to draw."


def picture_of_selection(state: DashboardState) -> Picture | None:
    """The selected prompt, under the earlier one that it is most like."""
    prompt, info = state.prompt, state.view.info
    if prompt is None or info is None or prompt.cached_tokens is None:
        return None

    def chain(drawn: PromptView) -> Chain:
        keys, tokenizer = list(keys_of(drawn.queued, info)), state.watched.encoder.tokenizer
        name = f"Prompt {drawn.id}"
        return chain_of(name, tokenizer, info.block_size, drawn.token_ids, keys, drawn.cached_tokens or 0, drawn.salt)

    if earlier := state.compared:
        return picture_of("The selected prompt, below the earlier one most like it", chain(earlier), chain(prompt))
    return picture_of("The selected prompt", chain(prompt))


def _styles(palette: Palette) -> dict[Ink | Look, Style]:
    return {
        Ink.PLAIN: Style(),
        Ink.TITLE: BOLD,
        Ink.LABEL: palette.muted,
        Ink.TOKEN: palette.cursor,
        Ink.JOINED: palette.lit,
        Ink.DIFFERING: palette.accent + Style(reverse=True, bold=True, underline=True),
        Ink.KEY: palette.cached + BOLD,
        Ink.MARK: palette.accent + BOLD,
        Look.HIT: palette.hit + BOLD,
        Look.COMPUTED: palette.computed,
        Look.UNCACHED: palette.muted,
        Look.CACHED: palette.cached,
        Look.BAD: palette.miss,
        Look.REPLY: palette.accent,
        Look.GAP: palette.accent + BOLD,
        Look.UNKNOWN: palette.muted,
    }
