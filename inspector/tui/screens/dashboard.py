"""The panels, and the keys that act on them."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Footer, Static

from inspector.live.session import Session
from inspector.logs.request import Request
from inspector.tui.screens.editor import Editor
from inspector.tui.screens.help import Help
from inspector.tui.state import Board
from inspector.tui.widgets.block_map import BlockMap
from inspector.tui.widgets.composer import Composer
from inspector.tui.widgets.detail import Detail
from inspector.tui.widgets.eviction_order import EvictionOrder
from inspector.tui.widgets.header import Header
from inspector.tui.widgets.journal import Journal
from inspector.tui.widgets.panel import Panel
from inspector.tui.widgets.prompts import Prompts
from inspector.wording import visible

# Events are folded and drawn this often, so a burst costs one repaint.
_TICK_SECONDS = 0.1


class Dashboard(Screen[None]):
    AUTO_FOCUS = "#prompts"
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("i", "type", "type"),
        Binding("e", "edit", "edit"),
        Binding("r", "resend", "resend"),
        Binding("m", "misses_only", "misses only"),
        Binding("c", "clear", "clear"),
        Binding("space", "pause", "pause"),
        Binding("question_mark", "help", "help"),
        Binding("q", "app.quit", "quit"),
        Binding("x", "cancel", show=False),
        Binding("f", "follow", show=False),
        Binding("escape", "back", show=False),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.board = Board(session, self.sync)
        self._header = Header(self.board)
        self._failure = Static(id="failure", markup=False)
        self._prompts = Prompts(self.board, "prompts")
        self._left = (self._prompts, Detail(self.board, "detail"))
        self._right = (
            BlockMap(self.board, "blocks"),
            EvictionOrder(self.board, "lru"),
            Journal(self.board, "events"),
        )
        self._announced = False

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._failure
        yield Horizontal(Vertical(*self._left, id="left"), Vertical(*self._right, id="right"), id="panels")
        yield Composer()
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.sync()
        self.set_interval(_TICK_SECONDS, self.tick)
        self.set_interval(1, self._age)

    def on_resize(self) -> None:
        # The map takes its height from the screen's, even where its own size has not changed.
        self.call_after_refresh(self.sync)

    def tick(self) -> None:
        if self.session.tick():
            self.sync()
        for warning in self.session.take_warnings():
            self.notify(visible(warning), severity="warning", timeout=8, markup=False)

    def sync(self) -> None:
        view = self.session.view
        self.board.update()
        self._header.sync()
        panels: tuple[Panel, ...] = (*self._left, *self._right)
        for panel in panels:
            panel.sync()
        if view.failure and not self._failure.display:
            self._failure.update(visible(view.failure))
            self._failure.display = True
        if self.session.player.finished and not view.active and not self._announced and self.session.ready:
            self._announced = True
            self.query_one(Composer).field.placeholder = "all played: press i to type, or e to edit a prompt"

    def _age(self) -> None:
        """Idle times grow without any event."""
        self._right[1].refresh()
        if self.board.block is not None:
            self._left[1].sync()

    def _engine_listens(self) -> bool:
        if not self.session.ready:
            why = (
                "The engine has stopped. Press q to quit."
                if self.session.view.failure
                else "The model is still loading."
            )
            self.notify(why, severity="warning")
        return self.session.ready

    def _selected_request(self) -> Request | None:
        if not self._engine_listens():
            return None
        request = None if self.board.prompt_id is None else self.session.requests.get(self.board.prompt_id)
        if request is None:
            self.notify("Select a prompt first.", severity="warning")
        return request

    def _send(self, request: Request | None) -> None:
        if request and self._engine_listens():
            # Stay on the user's own prompt, where following would move on to the log's next.
            self.board.misses_only = False
            self.board.select_prompt(self.session.send(request))

    def on_composer_sent(self, message: Composer.Sent) -> None:
        if self._engine_listens():
            request = self.session.typed(message.text, message.salt)
            self.query_one(Composer).field.clear()
            self.set_focus(self._prompts)
            if message.needs_editor:
                self.app.push_screen(Editor("New prompt", request), self._send)
            else:
                self._send(request)

    def action_type(self) -> None:
        self.query_one(Composer).field.focus()

    def action_edit(self) -> None:
        if (request := self._selected_request()) and self.board.prompt_id is not None:
            self.app.push_screen(Editor(f"Edit prompt {self.board.prompt_id}", request), self._send)

    def action_resend(self) -> None:
        self._send(self._selected_request())

    def action_cancel(self) -> None:
        if (prompt := self.board.prompt) and prompt.active:
            self.session.cancel(prompt.id)
        else:
            self.notify("The selected prompt is not running.", severity="warning")

    def action_clear(self) -> None:
        if self._engine_listens():
            self.session.clear()

    def action_pause(self) -> None:
        self.session.player.paused ^= True
        self.sync()

    def action_misses_only(self) -> None:
        self.board.misses_only ^= True
        if (prompt := self.board.prompt) and self.board.misses_only and not prompt.leading_miss:
            self.board.following = True
        self.sync()

    def action_follow(self) -> None:
        self.board.follow()

    def action_back(self) -> None:
        self.board.block = None
        self._prompts.focus()
        self.sync()

    def action_help(self) -> None:
        self.app.push_screen(Help())
