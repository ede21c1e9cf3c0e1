"""The two lines to type in: one for a prompt, and one for a search, which takes its place while it is open."""

import asyncio
import re
from dataclasses import dataclass
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Input, Label, Static

from inspector.runtime.wording import PUBLIC, salt_of
from inspector.tui.bars import preview_text
from inspector.tui.palette import palette_of
from inspector.tui.prompt_actions import PromptActions
from inspector.tui.state.dashboard import DashboardState
from inspector.view.preview import Preview

_NUMBER = re.compile(r"\s*#\s*([0-9]{0,18})\s*")


class _PromptInput(Input):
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

    def __init__(self, state: DashboardState, actions: PromptActions) -> None:
        super().__init__()
        self._state, self._actions = state, actions
        self._preview = Static(id="preview", markup=False)

    def compose(self) -> ComposeResult:
        yield Label(">", classes="chevron")
        yield _PromptInput(placeholder="type a prompt (press i)", id="text", compact=True, select_on_focus=False)
        yield self._preview
        yield Label("tenant")
        yield Input(placeholder=PUBLIC, id="tenant", compact=True)

    def look_ahead(self) -> None:
        """Show the blocks that the prompt being typed would match."""
        state, text = self._state, self.field.value if self.has_focus_within else ""
        preview: Preview | str = ""
        if text.strip() and state.watched.ready and state.watched.decodes and not state.lesson_lock:
            preview = self._actions.preview(self._actions.typed(text, self._salt))
        if preview or self._preview.display:
            state.selection.preview = preview if isinstance(preview, Preview) else None
            self._preview.display = bool(preview)
            self._preview.update(preview_text(preview, palette_of(self.app), 8))

    @on(Input.Changed)
    @on(Input.Blurred)
    @on(events.DescendantFocus)
    def _typed(self) -> None:
        before = self._state.selection.preview
        self.look_ahead()
        if before != self._state.selection.preview:
            self._state.changed()

    @property
    def _salt(self) -> str | None:
        return salt_of(self.query_one("#tenant", Input).value)

    @property
    def field(self) -> Input:
        return self.query_one("#text", Input)

    def submit(self, text: str, *, needs_editor: bool = False) -> None:
        self.post_message(self.Sent(text, self._salt, needs_editor))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.field.focus()
        if self.field.value.strip():
            self.submit(self.field.value)


class SearchLine(Horizontal):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,up,tab", "screen.leave_search"),
        # It acts before the next key is handed out, so that a key pressed at once does not land in the line.
        Binding("enter", "submit", priority=True),
    ]

    def __init__(self, state: DashboardState) -> None:
        super().__init__()
        self._state = state
        self._field = Input(
            placeholder="words in a prompt or a block, and filters", id="query", compact=True, select_on_focus=False
        )

    def compose(self) -> ComposeResult:
        yield Label("/", classes="chevron")
        yield self._field

    def open(self, text: str = "") -> None:
        with self._field.prevent(Input.Changed):
            self._field.value = text or self._state.prompts.query.source
            self._field.cursor_position = len(self._field.value)
        self.screen.add_class("-searching")
        self.screen.set_focus(self._field)

    def close(self) -> None:
        if self.screen.has_class("-searching"):
            self.screen.remove_class("-searching")

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.screen.has_class("-searching") and not _NUMBER.fullmatch(event.value):
            self._state.find(event.value)

    async def action_submit(self) -> None:
        # The field may not yet have taken the keys before this one.
        has_all_keys = asyncio.Event()
        self._field.call_later(has_all_keys.set)
        await has_all_keys.wait()
        await self.run_action("screen.leave_search")
        if not (typed := _NUMBER.fullmatch(self._field.value)):
            self._state.find(self._field.value)
        elif typed[1]:
            await self.run_action(f"screen.go_to({int(typed[1])})")

    def on_input_blurred(self) -> None:
        if self.app.app_focus:
            self.close()
