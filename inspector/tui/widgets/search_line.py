"""The line where a search is typed. It takes the composer's place while it is open."""

import re
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Label

from inspector.tui.state.dashboard import DashboardState

_NUMBER = re.compile(r"\s*#\s*([0-9]{0,18})\s*")


class SearchLine(Horizontal):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("down,up,tab", "screen.leave_search")]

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

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        await self.run_action("screen.leave_search")
        if (typed := _NUMBER.fullmatch(event.value)) and typed[1]:
            await self.run_action(f"screen.go_to({int(typed[1])})")

    def on_input_blurred(self) -> None:
        if self.app.app_focus:
            self.close()
