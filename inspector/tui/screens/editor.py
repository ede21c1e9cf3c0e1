"""Edit an earlier prompt and send it again."""

from itertools import accumulate
from typing import ClassVar

from msgspec.structs import replace
from rich.style import Style
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.color import Color
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.theme import Theme
from textual.timer import Timer
from textual.widgets import Button, Input, Label, Static, TextArea

from engine.errors import RequestError
from inspector.logs.request import TYPED, Request
from inspector.runtime.wording import PUBLIC, salt_of, tenant_name, visible
from inspector.tui.bars import preview_text
from inspector.tui.palette import palette_of
from inspector.tui.prompt_actions import PromptActions
from inspector.view.editing import BlockEdges, texts_of, with_texts
from inspector.view.preview import Preview

_TYPING_SECONDS = 0.08
# Terminals disagree on the width of joined emoji and of variants, so characters that do nothing stand in.
_STEADY = {"\u200d": "\u2060", "\ufe0f": "\u2063"}
# How much of their colour the even and the odd blocks are shaded with, so that the edge between two shows.
_SHADES = (0.2, 0.42)
# The marks of a block's first character, which need no colour. A bar stands in for a space or a line break, as an
# added one would move the text under the cursor.
_BAR, _UNDERLINE = "┊", Style(underline=True, bold=True)


def _shade(theme: Theme, *, matches: bool, block: int) -> Style:
    surface = Color.parse(theme.surface)
    # With 256 colours both shades come out grey, so the text has the colour too.
    ink = Color.parse(theme.success if matches else theme.warning)
    return Style(color=ink.rich_color, bgcolor=surface.blend(ink, _SHADES[block % 2]).rich_color)


class _Field(TextArea):
    """Shades its text block by block. Shows control characters as pictures, and turns them back when it is read."""

    def __init__(self, number: int, label: str, original: str) -> None:
        self._number, self._original = number, original
        self._edges: BlockEdges | None = None
        # Where each line began in the text that the edges were found for.
        self._line_starts: list[int] = []
        self._pictures = _STEADY | {c: visible(c) for c in set(original) - {"\n", "\t"} if visible(c) != c}
        self._pictured = original.translate(str.maketrans(self._pictures))
        super().__init__(self._pictured, highlight_cursor_line=False)
        self.border_title = label

    @property
    def value(self) -> str:
        return self._original if self.text == self._pictured else self._unpictured(self.text)

    def mark(self, edges: BlockEdges | None) -> None:
        newline = self.document.newline
        lengths = (len(self._unpictured(line) + newline) for line in self.text.split(newline))
        self._edges, self._line_starts = edges, [0, *accumulate(lengths)]
        # This is what makes a TextArea drop the lines that it has drawn.
        self.notify_style_update()
        self.refresh()

    def get_line(self, line_index: int) -> Text:
        line, edges = super().get_line(line_index), self._edges
        if edges is None or line_index >= len(self._line_starts):
            return line
        plain, start, theme = self._unpictured(line.plain), self._line_starts[line_index], self.app.current_theme
        pictures, column = str.maketrans(self._pictures), None
        for stretch in edges.stretches(self._number, start, start + len(plain) + 1):
            # A picture may be longer than its character.
            column = len(plain[: stretch.start - start].translate(pictures)) if column is None else column
            end = column + len(plain[stretch.start - start : stretch.end - start].translate(pictures))
            matches = stretch.block * edges.preview.block_size < edges.preview.cached_tokens
            has_edges = edges.preview.block_size > 1
            line.stylize(_shade(theme, matches=matches, block=stretch.block if has_edges else 0), column, end)
            if stretch.opens_block and has_edges and line.plain[column : column + 1] in ("", " "):
                line.plain = line.plain[:column] + _BAR + line.plain[column + 1 :]
            elif stretch.opens_block and has_edges:
                line.stylize(_UNDERLINE, column, column + 1)
            column = end
        return line

    def _unpictured(self, text: str) -> str:
        for character, picture in self._pictures.items():
            text = text.replace(picture, character)
        return text


class Editor(ModalScreen[Request | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+s", "send", priority=True),
        Binding("escape", "dismiss", priority=True),
    ]
    AUTO_FOCUS = "_Field"

    def __init__(self, title: str, request: Request, actions: PromptActions) -> None:
        super().__init__()
        self._title, self._request, self._actions = title, request, actions
        self._preview = Static(id="preview", markup=False)
        self._due: Timer | None = None
        self._tenant = tenant_name(request.salt) if request.salt else ""
        self._fields = [_Field(number, *labelled) for number, labelled in enumerate(texts_of(request.prompt))]
        self._legend = Static(id="legend", markup=False)
        # The preview that the fields' shading shows.
        self._marked: Preview | str | None = None

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = self._title
            dialog.border_subtitle = "tab next field · ctrl+s send · esc cancel"
            yield VerticalScroll(*self._fields, can_focus=False)
            yield self._legend
            yield self._preview
            with Horizontal(id="actions"):
                yield Label("tenant")
                yield Input(self._tenant, placeholder=PUBLIC, compact=True)
                yield Button("Send", "primary", compact=True, action="screen.send")
                yield Button("Cancel", compact=True, action="screen.dismiss")

    def on_mount(self) -> None:
        self._look_ahead()
        # The cache goes on changing while the dialog is open.
        self.set_interval(1, self._look_ahead)

    @on(TextArea.Changed)
    @on(Input.Changed)
    def _edited(self) -> None:
        if self._due:
            self._due.stop()
        self._due = self.set_timer(_TYPING_SECONDS, self._look_ahead)

    def _look_ahead(self) -> None:
        try:
            preview = self._actions.preview(self._edited_request())
        except RequestError as error:
            preview = str(error)
        self._preview.update(preview_text(preview, palette_of(self.app), 32, long=True))
        if preview != self._marked:
            self._marked = preview
            self._mark(preview)

    def _mark(self, preview: Preview | str) -> None:
        edges = None
        if isinstance(preview, Preview) and (watched := self._actions.ready_sender().watched).decodes:
            edges = BlockEdges(preview, watched, [field.value for field in self._fields])
            theme, size = self.app.current_theme, preview.block_size
            legend = Text.assemble(
                (" would match ", _shade(theme, matches=True, block=1)),
                " ",
                (" would be computed ", _shade(theme, matches=False, block=1)),
            )
            if size > 1:
                legend.append(f" {_BAR} or ").append("underline", _UNDERLINE).append(f": a new {size}-token block")
            self._legend.update(legend)
        self._legend.display = edges is not None
        for field in self._fields:
            field.mark(edges)

    def on_input_submitted(self) -> None:
        self.action_send()

    def action_send(self) -> None:
        try:
            self.dismiss(self._edited_request())
        except RequestError as error:
            self.notify(visible(str(error)), severity="error", markup=False)

    def _edited_request(self) -> Request:
        tenant = self.query_one(Input).value
        salt = self._request.salt if tenant == self._tenant else salt_of(tenant)
        prompt = with_texts(self._request.prompt, [field.value for field in self._fields])
        return replace(self._request, place=TYPED, prompt=prompt, salt=salt, output=None, server_ids=None, fix_of=None)
