"""The line where a search is typed. It takes the composer's place while it is open."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Label

from inspector.tui.state.dashboard import DashboardState


class SearchLine(Horizontal):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("down,up,tab", "screen.leave_search")]

    def __init__(self, state: DashboardState) -> None:
        super().__init__()
        self._state = state
        self._field = Input(placeholder="words in a prompt or a block, and filters", id="query", compact=True)

    def compose(self) -> ComposeResult:
        yield Label("/", classes="chevron")
        yield self._field

    def open(self) -> None:
        with self._field.prevent(Input.Changed):
            self._field.value = self._state.prompts.query.source
        self.screen.add_class("-searching")
        self.screen.set_focus(self._field)

    def close(self) -> None:
        if self.screen.has_class("-searching"):
            self.screen.remove_class("-searching")

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.screen.has_class("-searching"):
            self._state.find(event.value)

    async def on_input_submitted(self) -> None:
        await self.run_action("screen.leave_search")

    def on_input_blurred(self) -> None:
        if self.app.app_focus:
            self.close()
