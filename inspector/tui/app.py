"""The Textual application."""

import asyncio
import signal
import threading
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from inspector.live.session import Session
from inspector.tui.palette import THEME
from inspector.tui.screens.dashboard import Dashboard


class InspectorApp(App[None]):
    TITLE = "prefix-inspect"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False)]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.register_theme(THEME)
        self.theme = THEME.name

    def get_default_screen(self) -> Dashboard:
        return Dashboard(self.session)

    def on_mount(self) -> None:
        if not self.is_headless:
            # Dying on the spot would leave the terminal in its raw mode.
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.exit, None, 128 + number)

    def on_ready(self) -> None:
        # After the first frame. Not a Textual worker: quitting would wait for its download.
        threading.Thread(target=self.session.start, daemon=True).start()
