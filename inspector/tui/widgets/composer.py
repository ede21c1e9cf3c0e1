"""The line where a prompt is typed."""

from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Input, Label

from inspector.wording import PUBLIC, salt_of


class _Line(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "send"),
        Binding("tab", "app.focus_next", "tenant"),
        Binding("escape", "screen.back", "back"),
    ]

    def _on_paste(self, event: events.Paste) -> None:
        # An Input would keep the first line and drop the rest.
        lines = event.text.replace("\r\n", "\n").replace("\r", "\n")
        if "\n" in lines.rstrip("\n") and isinstance(self.parent, Composer):
            event.prevent_default().stop()
            at = self.cursor_position
            self.parent.submit(self.value[:at] + lines + self.value[at:], needs_editor=True)


class Composer(Horizontal):
    @dataclass
    class Sent(Message):
        text: str
        salt: str | None
        needs_editor: bool

    def compose(self) -> ComposeResult:
        yield Label(">", id="chevron")
        yield _Line(placeholder="type a prompt (press i)", id="text", compact=True, select_on_focus=False)
        yield Label("tenant")
        yield Input(placeholder=PUBLIC, id="tenant", compact=True)

    @property
    def field(self) -> Input:
        return self.query_one("#text", Input)

    def submit(self, text: str, *, needs_editor: bool = False) -> None:
        self.post_message(self.Sent(text, salt_of(self.query_one("#tenant", Input).value), needs_editor))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.field.focus()
        if self.field.value.strip():
            self.submit(self.field.value)
