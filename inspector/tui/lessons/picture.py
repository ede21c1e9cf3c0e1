"""The lessons' picture of tokens, blocks and keys, as a panel."""

from collections.abc import Callable, Sequence

from rich.style import Style
from rich.text import Text

from inspector.lessons.drawing import Ink, draw
from inspector.lessons.picture import Chain, Look, Picture, chain_of, picture_of
from inspector.runtime.wording import visible
from inspector.tui.palette import Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import Panel
from inspector.view.attribution import keys_of
from inspector.view.prompts import PromptView

_BOLD = Style(bold=True)
# Wider than this, the blocks of a prompt are too far apart to be read as one text.
_WIDEST = 132


class PicturePanel(Panel, can_focus=False):
    lines: Sequence[Text] = ()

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
        title = picture.title + " (a replay, not the loaded model)" * self._is_replay
        self.label(title, picture.caption + " · underlined: differs" * has_differing)
        return len(self.lines)

    def row(self, index: int) -> Text:
        return self.lines[index]

    def placeholder(self) -> Text:
        if (prompt := self.state.prompt) and prompt.message:
            return Text(f"\n{visible(prompt.message)}", self.palette.miss)
        return Text("\nThe picture is drawn from a real run, and shows here once there is one.", self.palette.muted)


def picture_of_selection(state: DashboardState) -> Picture | None:
    """The selected prompt, under the earlier one that it is most like."""
    prompt, info = state.prompt, state.view.info
    if prompt is None or info is None or prompt.cached_tokens is None:
        return None

    def chain(one: PromptView) -> Chain:
        keys, tokenizer = list(keys_of(one.queued, info)), state.watched.encoder.tokenizer
        name = f"Prompt {one.id}"
        return chain_of(name, tokenizer, info.block_size, one.token_ids, keys, one.cached_tokens or 0, one.salt)

    if earlier := state.compared:
        return picture_of("The selected prompt, below the earlier one most like it", chain(earlier), chain(prompt))
    return picture_of("The selected prompt", chain(prompt))


def _styles(palette: Palette) -> dict[Ink | Look, Style]:
    return {
        Ink.PLAIN: Style(),
        Ink.TITLE: _BOLD,
        Ink.LABEL: palette.muted,
        Ink.TOKEN: palette.cursor,
        Ink.DIFFERING: palette.accent + Style(reverse=True, bold=True, underline=True),
        Ink.KEY: palette.cached + _BOLD,
        Ink.MARK: palette.accent + _BOLD,
        Look.HIT: palette.hit + _BOLD,
        Look.COMPUTED: palette.computed,
        Look.UNCACHED: palette.muted,
        Look.UNKNOWN: palette.muted,
    }
