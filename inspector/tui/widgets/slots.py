"""llama-server's slots, and the sequences in its RAM cache. It takes the place of the block map."""

from rich.text import Text
from textual import events

from engine import events as ev
from inspector.analysis.sizes import memory_text
from inspector.runtime.wording import count
from inspector.tui.widgets.panel import Panel

_BAR = 24


class Slots(Panel):
    # For each row, its name and what it holds.
    held: tuple[tuple[str, ev.HeldTokens | None], ...] = ()
    longest = 1

    def measure(self) -> int:
        view = self.state.view
        rules, now = view.spec.slots, view.slots
        self.held = (
            *((f"slot {number}", tokens) for number, tokens in enumerate(now.slots)),
            *(("RAM", tokens) for tokens in now.saved),
        )
        self.longest = max((tokens.tokens for _, tokens in self.held if tokens), default=1) or 1
        if rules is None or rules.ram_mib == 0:
            self.label("Slots (no RAM cache)", "▒ running ■ idle")
        else:
            size = f", {memory_text(now.saved_bytes)}" if view.spec.block_bytes and now.saved else ""
            self.label("Slots, then RAM (oldest first)", f"{count(now.num_saved, 'sequence')} saved{size}")
        return len(self.held)

    def placeholder(self) -> Text:
        return Text("The slots show here once there are any.", self.palette.muted)

    def row(self, index: int) -> Text:
        (name, held), palette = self.held[index], self.palette
        if held is None:
            return Text.assemble((f" {name:<8}", palette.muted), ("empty", palette.faint))
        selected, width = held.request == self.state.selection.prompt_id, max(min(self.line_width - 25, _BAR), 1)
        bar = ("▒" if held.running else "■") * max(round(held.tokens / self.longest * width), 1)
        return Text.assemble(
            ("▸" if selected else " ", palette.cached),
            (f"{name:<8}", palette.muted),
            (f"{bar:<{width}}", palette.computed if held.running else palette.cached),
            f" {held.tokens:>7,} ",
            (f"#{held.request}", palette.accent),
            style=palette.lit if selected else "",
        )

    def on_click(self, event: events.Click) -> None:
        if (at := self.row_at(event)) and (held := self.held[at[0]][1]) and held.request in self.state.view.prompts:
            self.state.select_prompt(held.request)
