"""The line where a prompt is typed."""

from dataclasses import dataclass

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Input, Label


class Composer(Horizontal):
    @dataclass
    class Sent(Message):
        text: str
        tenant: str | None

    def compose(self) -> ComposeResult:
        yield Label(">", id="chevron")
        yield Input(placeholder="type a prompt (press i)", id="text", compact=True, select_on_focus=False)
        yield Label("tenant")
        yield Input(placeholder="public", id="tenant", compact=True)

    @property
    def field(self) -> Input:
        return self.query_one("#text", Input)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.field.focus()
        if self.field.value.strip():
            self.post_message(self.Sent(self.field.value, self.query_one("#tenant", Input).value.strip() or None))
