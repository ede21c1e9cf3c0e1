"""The keys that matter most right now; or, until the next key, what the last one did."""

from rich.style import Style
from rich.text import Text
from textual.timer import Timer
from textual.widgets import Input

from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.lines import Lines
from inspector.view.prompt_fix import has_fix
from inspector.wording import visible

# A key, what it does, and the action for a click.
Hint = tuple[str, str, str]

_ENTER = {"tree": "fold", "findings": "list its prompts", "fleet": "open"}
_MESSAGE_SECONDS = 6
_ALWAYS: list[Hint] = [("?", "help", "help"), ("q", "quit", "app.quit")]
_BACK: Hint = ("esc", "back", "back")


class Hints(Lines):
    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "hints")
        # In a lesson, its keys take the place of those that step through time.
        self.lesson: list[Hint] = []
        self._message: Text | None = None
        self._expiry: Timer | None = None

    def say(self, message: str = "", *, refusal: bool = False) -> None:
        if self._expiry:
            self._expiry.stop()
        elif not message:
            return
        style = self.palette.computed if refusal else self.palette.hit
        self._message = Text.assemble((visible(message), style)) if message else None
        self._expiry = self.set_timer(_MESSAGE_SECONDS, self.say) if message else None
        self.sync()

    def lines(self, width: int) -> list[Text]:
        if self._message:
            return list(self._message.wrap(self.app.console, width))
        typing = isinstance(self.screen.focused, Input)
        hints, last = (self._while_typing(), []) if typing else (self._hints(), _ALWAYS)
        while sum(len(key) + len(words) + 3 for key, words, _ in hints + last) - 2 > width and hints:
            hints.pop()
        key_style, words_style = self.palette.accent + Style(bold=True), self.palette.muted
        parts = []
        for key, words, action in hints + last:
            parts.append(Text.assemble((key, key_style), (f" {words}", words_style)))
            if action:
                parts[-1].apply_meta({"@click": action if "." in action else f"screen.{action}"})
        return [Text("  ").join(parts)]

    def _while_typing(self) -> list[Hint]:
        if self.screen.focused and self.screen.focused.id == "query":
            return [("enter", "keep", ""), ("esc", "clear", "back"), ("tenant: cause: state:", "filter", "")]
        return [("enter", "send", ""), ("tab", "tenant", ""), _BACK]

    def _hints(self) -> list[Hint]:
        """The first are the last to be left out."""
        state, report = self.state, self.state.prompt.report if self.state.prompt else None
        if state.lesson.locked:
            return [*self.lesson, ("↑↓", "select", ""), ("tab", "next panel", ""), (", .", "step an event", "")]
        hints: list[Hint] = []
        if state.mode != "cache":
            hints += [_BACK, ("enter", _ENTER[state.mode], "")]
        elif state.prompts.filtered:
            hints.append(("esc", "show all", "back"))
        if self.lesson:
            hints += [self.lesson[1], ("i", "type", "type"), ("r", "resend", "resend"), ("e", "edit", "edit")]
        elif state.time.past:
            hints += [("f", "live", "follow"), ("←→", "event", "step(-1)"), ("[]", "request", "step_request(-1)")]
        else:
            hints += [("space", "pause", "pause"), ("←→", "step", "step(-1)")]
        if state.prompts.search:
            hints.append(("n", "next block", "next_block(1)"))
        if state.mode == "cache" and report and report.evictions:
            hints.append(("b", "its eviction", "to_eviction"))
        if state.mode == "cache" and state.sender and has_fix(report):
            hints.append(("R", "fix", "fix"))
        if state.fleet.is_recording:
            hints.append(("p", "play", "hold"))
        if len(state.fleet.sessions) > 1 and state.mode != "fleet":
            hints.append(("v", "fleet", "show('fleet')"))
        hints += [("t", "tree", "show('tree')"), ("d", "findings", "show('findings')"), ("m", "misses", "misses_only")]
        hints.append(("/", "search", "search"))
        if state.sender:
            hints += [("i", "type", "type"), ("e", "edit", "edit"), ("c", "clear", "clear")]
        return list(dict.fromkeys([*hints, ("s", "sort", "sort"), (":", "commands", "app.command_palette")]))
