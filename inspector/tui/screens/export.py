"""Asks for a file name, and saves the listed prompts there."""

import shlex
import time
from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from engine.errors import UserError
from inspector.runtime.wording import count, visible
from inspector.view.export import export
from inspector.view.prompts import PromptView


class Export(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, prompts: Sequence[PromptView]) -> None:
        super().__init__()
        self._prompts = prompts
        self._note = Static("A log for `prefix-inspect analyze`, readable by you only.", markup=False)

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = f"Export {count(len(self._prompts), 'prompt')}"
            dialog.border_subtitle = "enter saves · esc cancels"
            yield self._note
            yield Input(time.strftime("prompts-%Y%m%d-%H%M%S.jsonl"), compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            saved = export(self._prompts, event.value)
        except UserError as error:
            self._note.update(visible(str(error)))
            self._note.add_class("error")
            return
        self.dismiss(f"Saved {count(saved, 'prompt')}. Run: prefix-inspect analyze {shlex.quote(event.value)}")
