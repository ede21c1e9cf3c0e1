"""The keys, and how to read the panels."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

_HELP = """\
[b]Keys[/]
[$primary]i[/]      type a prompt; tab: tenant   [$primary]tab[/]    next panel
[$primary]e[/]      edit the prompt and resend   [$primary]↑ ↓[/]    select; or click
[$primary]r[/]      resend it as it is           [$primary]← →[/]    move in the block map
[$primary]x[/]      cancel it                    [$primary]f[/]      follow the newest prompt
[$primary]m[/]      leading-block misses only    [$primary]esc[/]    back to the prompts
[$primary]c[/]      clear the cache              [$primary]?[/]      this help
[$primary]space[/]  pause or resume the log      [$primary]q[/]      quit

[b]Prompts[/]
[$success]█[/] matched: prefill skipped   [$warning]▒[/] computed   ░ partial: not cached
[b $error]![/] leading block missed: its first block was [$error]unseen[/] so far, was
  [$error]evicted[/] or [$error]cleared[/], or had been sent by another [$error]tenant[/]

[b]Blocks[/]
[$warning]1[/] [b $success]2[/] [b $success]3[/] refcount: the requests that hold it, which bars eviction
[$primary]▪[/] cached, held by none   [$primary]■[/] the selected prompt's   · free

Hit rate is cached prompt tokens over all prompt tokens so far.
First-token times (TTFT) are medians; a hit is half cached or more."""


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as dialog:
            yield Static(_HELP)
            dialog.border_title = "Help"
            dialog.border_subtitle = "esc closes"

    def on_click(self) -> None:
        self.dismiss()
