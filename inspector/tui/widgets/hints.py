"""The keys that matter most right now; or, until the next key, what the last one did."""

from rich.text import Text
from textual.timer import Timer
from textual.widgets import Input

from inspector.runtime.wording import visible
from inspector.tui.palette import BOLD
from inspector.tui.state.dashboard import DashboardState, Mode
from inspector.tui.widgets.lines import Lines
from inspector.view.prompt_fix import has_fix

# A key, what it does, and the action for a click.
Hint = tuple[str, str, str]

_OF_A_VIEW: dict[Mode, list[Hint]] = {
    "tree": [("enter", "fold", "")],
    "findings": [
        ("enter", "list its prompts", ""),
        ("a", "simulate its fix", "what_if"),
        ("b", "where it began", "to_cause"),
    ],
    "fleet": [("enter", "open", "")],
    "overview": [("enter", "show only this", ""), ("←→", "group by", ""), ("d", "findings", "show('findings')")],
    "diff": [("n N", "next, previous prompt", ""), ("enter", "fold or unfold", "")],
    "what_if": [("↑↓", "choose", ""), ("←→", "change", ""), ("enter", "tick a fix", "")],
}
_OF_CALLS: list[Hint] = [
    ("b", "latest break", "to_cause"),
    ("D", "diff", "show('diff')"),
    ("a", "what if", "what_if"),
    ("d", "findings", "show('findings')"),
    ("enter", "narrow", "narrow"),
    ("m", "breaks only", "misses_only"),
    ("o", "overview", "show('overview')"),
    ("/", "search", "search"),
]
# A message stays for this long, and longer for each character, as it may be a command to copy.
_MESSAGE_SECONDS, _CHARACTER_SECONDS = 3, 0.1
_ALWAYS: list[Hint] = [("?", "help", "help"), ("q", "quit", "app.quit")]
_BACK: Hint = ("esc", "back", "back")
PAUSE: Hint = ("space", "pause", "pause")


class Hints(Lines):
    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "hints")
        self._message: Text | None = None
        self._expiry: Timer | None = None

    def say(self, message: str = "", *, refusal: bool = False) -> None:
        if self._expiry:
            self._expiry.stop()
        elif not message:
            return
        style = self.palette.computed if refusal else self.palette.hit
        self._message = Text.assemble((visible(message), style)) if message else None
        self._expiry = (
            self.set_timer(_MESSAGE_SECONDS + _CHARACTER_SECONDS * len(message), self.say) if message else None
        )
        self.sync()

    def lines(self, width: int) -> list[Text]:
        if self._message:
            return list(self._message.wrap(self.app.console, width))
        typing = isinstance(self.screen.focused, Input)
        hints, last = (self._while_typing(), []) if typing else (self._hints(), _ALWAYS)
        while sum(len(key) + len(words) + 3 for key, words, _ in hints + last) - 2 > width and hints:
            hints.pop()
        key_style, words_style = self.palette.accent + BOLD, self.palette.muted
        parts = []
        for key, words, action in hints + last:
            parts.append(Text.assemble((key, key_style), (f" {words}", words_style)))
            if action:
                parts[-1].apply_meta({"@click": action if "." in action else f"screen.{action}"})
        return [Text("  ").join(parts)]

    def _while_typing(self) -> list[Hint]:
        if self.screen.focused and self.screen.focused.id == "query":
            syntax = [("#12", "go to it", ""), ("tenant: cause: state:", "filter", "")]
            return [("enter", "keep", ""), ("esc", "clear", "back"), *syntax]
        return [("enter", "send", ""), ("tab", "tenant", ""), _BACK]

    def _stepping_hints(self) -> list[Hint]:
        if not self.state.time.past:
            return [("←", "rewind", "step(-1)")]
        return [("f", "live", "follow"), ("←→", "step an event", "step(-1)"), ("[]", "a prompt", "step_request(-1)")]

    def _hints(self) -> list[Hint]:
        """Most important first, as a narrow screen drops the last."""
        state, report = self.state, self.state.prompt.report if self.state.prompt else None
        hints: list[Hint] = []
        if state.full_screen:
            hints.append(("z", "leave full screen", "full_screen"))
        if self.screen.focused and self.screen.focused.id == "blocks":
            hints.append(("+ -", "zoom", "zoom(-1)"))
        if state.mode != "cache":
            has_no_text = state.mode == "diff" and state.source.only_reports
            hints += [_BACK, *(_OF_A_VIEW["diff"][:1] if has_no_text else _OF_A_VIEW[state.mode])]
        elif state.prompts.filtered or state.scope:
            hints.append(("esc", "show all", "back"))
        if state.mode in ("overview", "diff", "what_if") or (state.mode == "findings" and state.source.calls):
            return hints
        if state.mode == "cache" and state.source.calls:
            return [*hints, *self._stepping_hints()[:1], *_OF_CALLS] if state.time.past else [*hints, *_OF_CALLS, PAUSE]
        if state.prompts.search:
            hints.append(("n", "next block", "next_block(1)"))
        hints += self._stepping_hints()
        if state.mode == "cache":
            hints += [("d", "findings", "show('findings')"), ("a", "what if", "what_if")]
        if state.mode == "cache" and report and report.evictions:
            hints.append(("b", "its eviction" if state.source.blocks else "what overwrote it", "to_cause"))
        if state.mode == "cache" and state.sender and has_fix(report):
            hints.append(("R", "resend fixed", "fix"))
        if state.mode == "cache":
            hints.append(("o", "overview", "show('overview')"))
        if state.monitor.is_recording:
            hints.append(("p", "play", "hold"))
        if len(state.monitor.caches) > 1 and state.mode != "fleet":
            hints.append(("v", "replicas", "show('fleet')"))
        hints.append(("D", "diff", "show('diff')"))
        if not state.time.past:
            hints.append(PAUSE)
        if not state.full_screen:
            hints.append(("z", "full screen", "full_screen"))
        hints.append(("/", "search", "search"))
        if state.mode != "tree":
            hints.append(("t", "tree", "show('tree')"))
        hints.append(("m", "misses only", "misses_only"))
        if state.sender:
            hints += [("i", "type", "type"), ("e", "edit", "edit"), ("c", "clear the cache", "clear")]
        return list(dict.fromkeys([*hints, ("s", "sort", "sort"), (":", "commands", "app.command_palette")]))
