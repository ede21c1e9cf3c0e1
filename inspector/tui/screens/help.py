"""The keys, and how to read the panels."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from inspector.tui.keys import KEYS
from inspector.tui.palette import palette_of

_COLUMNS = (("Time", "Send"), ("Look", "More"))
_LEGEND = """\
[b]Prompts[/]
[$success]█[/] matched: prefill skipped   [$warning]▒[/] computed   ░ partial: not cached
[b $error]![/] its leading block missed. The word after it is the cause; [i]cold[/] is none
[b $error]»[/] an early break: its match ends near the front of repeated text

[b]Blocks[/]
[$warning]1[/] [b $success]2[/] [b $success]3[/] refcount: the requests that hold it, which bars eviction
[$primary]▪[/] cached, held by none   [$primary]■[/] the selection's   [$accent]?[/] found   · free
On a hybrid model: [$primary]▪[/] full attention   [$primary]▫[/] a window's   [$primary]◆[/] a Mamba state
llama-server's slots: [$warning]█[/] running   [$primary]▒[/] idle, or saved in RAM
Zoomed out: [$primary]░[/] cached, never hit   [$success]▒▓█[/] more and more were hit   [$warning]#[/] in use

[b]Search[/]
Words, and filters: [$primary]refund tenant:acme cause:clock state:running[/]

Tab moves between panels, and ↑ ↓ or a click selects. In the block map
← → move too, so step with , and . there. Selecting an event goes to it.
Hit rate is cached prompt tokens over all prompt tokens so far.
First-token times (TTFT) are medians; a hit is half cached or more."""


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def __init__(self, *, sends: bool) -> None:
        super().__init__()
        self._keys = [key for key in KEYS if key.help and (sends or not key.sends)]

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as dialog:
            yield Horizontal(*(Static(self._column(groups)) for groups in _COLUMNS))
            yield Static(_LEGEND)
            dialog.border_title = "Help"
            dialog.border_subtitle = "↑ ↓ scroll · esc closes"

    def _column(self, groups: tuple[str, ...]) -> Text:
        text, style = Text(), palette_of(self.app.current_theme).cached
        for group in groups:
            if keys := [key for key in self._keys if key.group == group]:
                text.append(f"{group}\n", "bold")
                for key in keys:
                    text.append(f"{key.shown:<6}", style).append(f"{key.help}\n")
                text.append("\n")
        text.rstrip()
        return text

    def on_click(self) -> None:
        self.dismiss()
