"""Edit an earlier prompt and send it again."""

from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, TextArea

from engine.errors import RequestError
from inspector.live.editing import texts_of, with_texts
from inspector.logs.request import TYPED, Request
from inspector.wording import PUBLIC, salt_of, tenant_name, visible


class _Field(TextArea):
    """Shows control characters as pictures, and turns them back when the text is read."""

    def __init__(self, label: str, original: str) -> None:
        self._original = original
        self._pictures = {c: visible(c) for c in set(original) - {"\n", "\t"} if visible(c) != c}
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

    def __init__(self, title: str, request: Request) -> None:
        super().__init__()
        self._title = title
        self._request = request
        self._tenant = tenant_name(request.salt) if request.salt else ""
        self._fields = [_Field(label, text) for label, text in texts_of(request.prompt)]

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = self._title
            dialog.border_subtitle = "tab next field · ctrl+s send · esc cancel"
            yield VerticalScroll(*self._fields, can_focus=False)
            with Horizontal(id="actions"):
                yield Label("tenant")
                yield Input(self._tenant, placeholder=PUBLIC, compact=True)
                yield Button("Send", "primary", compact=True, action="screen.send")
                yield Button("Cancel", compact=True, action="screen.dismiss")

    def on_input_submitted(self) -> None:
        self.action_send()

    def action_send(self) -> None:
        tenant = self.query_one(Input).value
        salt = self._request.salt if tenant == self._tenant else salt_of(tenant)
        try:
            prompt = with_texts(self._request.prompt, [field.value for field in self._fields])
        except RequestError as error:
            self.notify(str(error), severity="error", markup=False)
            return
        self.dismiss(replace(self._request, place=TYPED, prompt=prompt, salt=salt, output=None))
