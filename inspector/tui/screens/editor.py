"""Edit an earlier prompt and send it again."""

from typing import ClassVar

from msgspec.structs import replace
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.timer import Timer
from textual.widgets import Button, Input, Label, Static, TextArea

from engine.errors import RequestError
from inspector.logs.request import TYPED, Request
from inspector.tui.bars import preview_text
from inspector.tui.palette import palette_of
from inspector.tui.prompt_actions import PromptActions
from inspector.view.editing import texts_of, with_texts
from inspector.wording import PUBLIC, salt_of, tenant_name, visible

_TYPING_SECONDS = 0.08
# Terminals disagree on the width of joined emoji and of variants, so characters that do nothing stand in.
_STEADY = {"\u200d": "\u2060", "\ufe0f": "\u2063"}


class _Field(TextArea):
    """Shows control characters as pictures, and turns them back when the text is read."""

    def __init__(self, label: str, original: str) -> None:
        self._original = original
        self._pictures = _STEADY | {c: visible(c) for c in set(original) - {"\n", "\t"} if visible(c) != c}
        self._shown = original.translate(str.maketrans(self._pictures))
        super().__init__(self._shown, highlight_cursor_line=False)
        self._label = label

    def on_mount(self) -> None:
        self.border_title = self._label

    @property
    def value(self) -> str:
        if self.text == self._shown:
            return self._original
        text = self.text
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
        self._actions = actions
        self._preview = Static(id="preview", markup=False)
        self._due: Timer | None = None
        self._title = title
        self._request = request
        self._tenant = tenant_name(request.salt) if request.salt else ""
        self._fields = [_Field(label, text) for label, text in texts_of(request.prompt)]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = self._title
            dialog.border_subtitle = "tab next field · ctrl+s send · esc cancel"
            yield VerticalScroll(*self._fields, can_focus=False)
            yield self._preview
            with Horizontal(id="actions"):
                yield Label("tenant")
                yield Input(self._tenant, placeholder=PUBLIC, compact=True)
                yield Button("Send", "primary", compact=True, action="screen.send")
                yield Button("Cancel", compact=True, action="screen.dismiss")

    def on_mount(self) -> None:
        self._look_ahead()
        # The cache goes on changing behind the dialog.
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
        self._preview.update(preview_text(preview, palette_of(self.app.current_theme), 32, long=True))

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
