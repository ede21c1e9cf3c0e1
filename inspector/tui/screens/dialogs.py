"""The small dialogs: the help, and the file name for an export."""

import time
from collections.abc import Iterable, Sequence
from typing import ClassVar

from rich.style import Style
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from engine.errors import UserError
from inspector.runtime.wording import count, visible
from inspector.tui.keys import Key
from inspector.tui.legend import CALL_LEGEND, LEGEND
from inspector.tui.palette import palette_of
from inspector.view.export import export
from inspector.view.prompts import PromptView
from inspector.view.watched_cache import WatchedCache

_NOTES = """\
[b]Search[/] takes words and filters: [$primary]refund tenant:acme cause:eviction state:running[/]
[b]Hit rate[/] is cached prompt tokens over all prompt tokens so far.
[b]TTFT[/] is the time to the first token. The header has medians; there, a hit has half or more cached.
[b]first seen[/] in place of a cause means that no earlier prompt began this way, so the miss could not be avoided.
[b]new text[/], [b]changed[/] and [b]last token[/] say why a partial hit ended where it did. They are not findings.
Tab moves between panels, and ↑ ↓ or a click selects. A panel may use ← → itself; , and . always step through time."""
_CALL_NOTES = """\
[b]The bill[/] is for input alone. [b]With no breaks[/], the tokens that breaks lost are priced as reads.
[b]An entry[/] is what a conversation's latest call left in the cache. Each call renews it.
Tab moves between panels, and ↑ ↓ or a click selects. Times are in UTC."""


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def __init__(self, keys: Iterable[Key], *, calls: bool) -> None:
        super().__init__()
        self._keys, self._calls = list(keys), calls

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog") as dialog:
            groups = list(dict.fromkeys(key.group for key in self._keys))
            # The second column begins with the group that reaches the middle.
            middle = sorted(groups.index(key.group) for key in self._keys)[len(self._keys) // 2]
            yield Horizontal(Static(self._column(groups[:middle])), Static(self._column(groups[middle:])))
            yield Static(self._legend())
            yield Static(_CALL_NOTES if self._calls else _NOTES)
            dialog.border_title = "Help: keys, then the legend"
            dialog.border_subtitle = "↑ ↓ scroll · esc closes"

    def _column(self, groups: list[str]) -> Text:
        text, style = Text(), palette_of(self.app).cached
        for group in groups:
            text.append(f"{group}\n", "bold")
            for key in self._keys:
                if key.group == group:
                    text.append(f"{key.label:<6}", style).append(f"{key.help}\n")
            text.append("\n")
        text.rstrip()
        return text

    def _legend(self) -> Table:
        palette, table = palette_of(self.app), Table.grid(padding=(0, 1))
        for title, glyphs in (CALL_LEGEND if self._calls else LEGEND).items():
            table.add_row("", Text(title, "bold"))
            for glyph in glyphs:
                table.add_row(Text(glyph.symbols, Style(color=getattr(palette, glyph.style).color)), glyph.meaning)
            table.add_row()
        return table

    def on_click(self) -> None:
        self.dismiss()


class Export(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, prompts: Sequence[PromptView], watched: WatchedCache) -> None:
        super().__init__()
        self._prompts, self._watched = prompts, watched
        self._note = Static("A log for `prefix-inspect analyze`, readable by you only.", markup=False)

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = f"Export {count(len(self._prompts), 'prompt')}"
            dialog.border_subtitle = "enter saves · esc cancels"
            yield self._note
            yield Input(time.strftime("prompts-%Y%m%d-%H%M%S.jsonl"), compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self.dismiss(export(self._prompts, event.value, self._watched))
        except UserError as error:
            self._note.update(visible(str(error)))
            self._note.add_class("error")
