"""The Textual application, and what its command palette offers."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, SystemCommand
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.driver import Driver
from textual.message import Message
from textual.screen import ModalScreen, Screen

from engine.errors import UserError
from inspector.runtime import hangup
from inspector.runtime.background import may_work
from inspector.runtime.wording import count, tenant_name
from inspector.sources.monitor import Monitor
from inspector.sources.sender import Sender
from inspector.tui.palette import THEMES
from inspector.tui.screens.dashboard import Dashboard
from inspector.tui.update_loop import tune_interpreter
from inspector.view.search import STATES, Order

_MOST_TENANTS = 30


class InspectorApp(App[UserError]):
    TITLE = "prefix-inspect"
    CSS_PATH = "dashboard.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False)]

    def __init__(self, monitor: Monitor, sender: Sender | None = None, theme: str = "dark") -> None:
        super().__init__()
        self.monitor, self.sender = monitor, sender
        for available in THEMES.values():
            self.register_theme(available)
        self.theme = THEMES[theme].name

    def get_default_screen(self) -> Dashboard:
        return Dashboard(self.monitor, self.sender)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        return _commands(screen) if isinstance(screen, Dashboard) else ()

    def get_driver_class(self) -> type[Driver]:
        class Hurrying(super().get_driver_class()):  # type: ignore[misc]
            def process_message(self, message: Message) -> None:
                # Here, on the thread that reads the terminal: any work would delay each of a key's many turns of the
                # event loop. The update loop lets work go on.
                if isinstance(message, events.Key):
                    may_work.clear()
                super().process_message(message)

        return Hurrying

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded and isinstance(self.screen, Dashboard):
            self.screen.hints.say()
        await super().on_event(event)

    async def run_action(self, *arguments: Any, **options: Any) -> bool:
        """An action that cannot be done raises UserError, and the dashboard's last line then says why."""
        with self.screen.showing_refusals() if isinstance(self.screen, Dashboard) else nullcontext():
            return await super().run_action(*arguments, **options)
        return True

    def on_mount(self) -> None:
        if not self.is_headless:
            # Dying on the spot would leave the terminal in its raw mode.
            for number in hangup.stop_signals():
                asyncio.get_running_loop().add_signal_handler(number, self.exit, None, 128 + number)

    def on_ready(self) -> None:
        if not self.is_headless:
            tune_interpreter()
        if self.sender:
            # After the first frame. Not a Textual worker: quitting would wait for its download.
            threading.Thread(target=self.sender.start, daemon=True).start()

    def pop_screen(self) -> AwaitComplete:
        # Two keys that arrive together can both close one dialog.
        return super().pop_screen() if isinstance(self.screen, ModalScreen) else AwaitComplete()

    def action_switch_theme(self) -> None:
        self.theme = THEMES["light" if self.current_theme.dark else "dark"].name


def _commands(screen: Dashboard) -> Iterator[SystemCommand]:
    for key in screen.usable_keys:
        if key.command:
            yield SystemCommand(key.command, f"key: {key.label}", partial(screen.run_action, key.action))
    for order in Order:
        yield SystemCommand(f"Sort by {order.value}", "key: s", partial(screen.action_sort, order))
    prompts = screen.state.view.prompts.values()
    filters = {
        "cause": Counter(filter(None, map(screen.state.watched.cause_name, prompts))).most_common(),
        "tenant": Counter(tenant_name(prompt.salt) for prompt in prompts).most_common(_MOST_TENANTS),
    }
    for name, values in filters.items():
        for value, times in values:
            word = f'{name}:"{value}"' if " " in value else f"{name}:{value}"
            # The palette reads a title as markup, and a tenant's name is not ours.
            title = f"Filter by {name}: {value}".replace("[", "(").replace("]", ")")
            yield SystemCommand(title, count(times, "prompt"), partial(screen.action_filter, word))
    for state in STATES:
        word = f"state:{state}"
        yield SystemCommand(f"Filter by state: {state}", f"/{word}", partial(screen.action_filter, word))
