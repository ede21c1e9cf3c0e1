"""What is selected: a prompt, cut at its block edges; a block; a run of blocks; or a finding."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

from rich.style import Style
from rich.text import Text
from textual import events

from inspector.runtime.wording import visible
from inspector.tui.cells import wrap, wrap_plain
from inspector.tui.facts.blocks import block_facts, just_evicted, run_facts
from inspector.tui.facts.call import call_facts
from inspector.tui.facts.finding import finding_facts
from inspector.tui.facts.layout import Fact
from inspector.tui.facts.prompt import prompt_facts
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.fleet import fleet_facts
from inspector.tui.widgets.panel import Panel
from inspector.view.prompts import PromptView

# A slot has no blocks, so a prompt is cut where its hit ends, and into stretches of this many tokens.
_SLOT_TOKENS = 32
_PLACEHOLDERS = {
    "cache": "The selected prompt shows here: why it missed, its text cut at block edges, and its reply.",
    "tree": "Select a run with ↓ or a click, to see its text, its blocks and where it forks.",
    "findings": "The selected finding shows here, with its evidence and its fix.",
    "overview": "The selected row has no finding. What it computes is new text, or too little to matter.",
}


class Detail(Panel):
    def __init__(self, state: DashboardState, id: str) -> None:
        super().__init__(state, id)
        # What is on show, to go back to the top when it changes.
        self._subject: Hashable = None
        self._heading: list[Text] = []
        self._prompt: PromptView | None = None
        # A long prompt would take seconds to cut whole, so a block counts as one line until it is scrolled to.
        self._cut_for: Hashable = None
        self._ids = array("I")
        # The token at which each block begins.
        self._starts: Sequence[int] = ()
        self._block_lines: dict[int, list[str]] = {}
        self._heights: list[int] = []
        self._ends: list[int] = []

    def measure(self) -> int:
        state, palette, self._prompt = self.state, self.palette, None
        facts: Iterable[Fact] = ()
        if state.selection.block is not None:
            gone = ", just evicted" if just_evicted(state, state.selection.block) else ""
            self._show(state.selection.block, f"Block b{state.selection.block}{gone}", "esc shows the prompt again")
            facts = block_facts(state, state.selection.block, palette)
        elif state.mode == "tree":
            self._show(state.selection.run_key, "Run of blocks" if not state.node or state.node.blocks else "Partition")
            facts = run_facts(state, state.node, palette) if state.node else ()
        elif state.mode == "fleet":
            self._show("fleet", "Routing and duplicated prefixes")
            facts = fleet_facts(state, palette)
        elif state.mode in ("findings", "overview"):
            group = state.selection.group
            finding = state.selection.finding if state.mode == "findings" else group and group.finding
            title = f"{finding.cause.name}: {finding.cause.title}" if finding else "Finding"
            self._show(title, title)
            facts = finding_facts(finding, state.ranking, palette) if finding else ()
        elif state.source.calls:
            call = state.call
            whose = f" of {call.conversation.label}{' broke the cache' if call.broke else ''}" if call else ""
            self._show(
                ("call", state.selection.prompt_id), f"Call #{state.prompt.id}{whose}" if state.prompt else "Call"
            )
            facts = call_facts(state, state.prompt, palette) if state.prompt else ()
        elif prompt := state.prompt:
            flag = ": leading block missed" if prompt.leading_miss else ": an early break" if prompt.early_break else ""
            title = f"{'Prompt' if state.source.requests else 'Chain'} #{prompt.id}{flag}"
            legend = "■ matched □ computed · partial" if state.source.requests else "■ was cached □ stored"
            self._show(("prompt", prompt.id), title, legend)
            facts, self._prompt = prompt_facts(state, prompt, palette), prompt
        else:
            self._show(None, "Prompt")
        self._heading = [line for fact in facts for line in self._wrapped(fact)]
        if len(self._heading) > self.top + self.page and not self.subtitle:
            self.subtitle = "↓ for more" if self.has_focus else "tab, then ↓ for more"
        if self._prompt and state.source.blocks:
            self._heading.append(Text(" Its text, by cache block (- = not cached):", palette.faint))
        return len(self._heading) + (self._cut(self._prompt) if self._prompt else 0)

    def _show(self, subject: Hashable, title: str, subtitle: str = "") -> None:
        self.label(title, subtitle)
        if subject != self._subject:
            self._subject = subject
            self.scroll_top(0)

    def _wrapped(self, fact: Fact) -> Iterable[Text]:
        label = fact.label or Text()
        lines = wrap(fact.text, max(self.line_width - 2 - label.cell_len, 8), self.app.console)
        return (Text.assemble(" ", " " * label.cell_len if n else label, line) for n, line in enumerate(lines))

    def _cut(self, prompt: PromptView) -> int:
        """Cut the blocks that are on screen into lines. Returns the rows of all of them."""
        state, width = self.state, max(self.line_width - self._gutter, 8)
        has_blocks, hit = state.source.blocks, prompt.cached_ids
        if self._cut_for != (subject := (state.watched, prompt.id, width, has_blocks or hit)):
            self._cut_for, self._ids, self._block_lines = subject, prompt.token_ids, {}
            self._starts = range(0, prompt.queued.num_tokens, state.block_size)
            if not has_blocks:
                self._starts = [*range(0, hit, _SLOT_TOKENS), *range(hit, prompt.queued.num_tokens, _SLOT_TOKENS)]
            self._heights = [1] * len(self._starts)
            self._ends = list(range(1, len(self._heights) + 1))
        first = bisect_right(self._ends, self.top - len(self._heading))
        rows, known = 0, len(self._block_lines)
        for at in range(first, len(self._heights)):
            if at not in self._block_lines:
                end = self._starts[at + 1] if at + 1 < len(self._starts) else prompt.queued.num_tokens
                if has_blocks:
                    text = state.watched.block_text(self._ids, at)
                else:
                    text = state.watched.span_text(self._ids, self._starts[at], end)
                self._block_lines[at] = wrap_plain(visible(text), width, self.app.console)
                self._heights[at] = len(self._block_lines[at])
            # The first may be partly above the top.
            rows += self._heights[at] if at > first else 0
            if rows >= self.page:
                break
        if len(self._block_lines) > known:
            self._ends = list(accumulate(self._heights))
        return self._ends[-1] if self._ends else 0

    def placeholder(self) -> str:
        mode, selection = self.state.mode, self.state.selection
        if mode == "cache" and selection.prompt_id is not None and not selection.following:
            return f"\n#{selection.prompt_id} is not there at this moment."
        if mode == "cache" and self.state.source.calls:
            return "\nThe selected call shows here. If it broke the cache, so do the cause and the price."
        return "\n" + _PLACEHOLDERS.get(mode, "")

    def row(self, index: int) -> Text:
        if index < len(self._heading):
            return self._heading[index]
        position, line = self._block_at(index)
        state, palette, prompt = self.state, self.palette, self._prompt
        assert prompt is not None
        if prompt.cached_tokens is None:
            glyph, style = "│", palette.faint
        elif self._starts[position] < prompt.cached_ids:
            glyph, style = "■", palette.hit
        elif self._starts[position] + state.block_size <= prompt.queued.num_tokens:
            glyph, style = "□", palette.computed
        else:
            glyph, style = "·", palette.muted
        where, ink = "-", palette.muted
        if (block := state.selection.resident.get(position)) is not None:
            where, ink = f"b{block}", palette.prefixes[state.view.pool.blocks[block].colour].ink
        text = Text.assemble(
            (f"{where if state.source.blocks and not line else '':>{self._gutter - 3}} ", ink),
            ("  " if line else glyph + " ", style),
            # Alternate brightness, so that the edges show where blocks take several lines.
            (self._block_lines.get(position, [""])[line], palette.muted if position % 2 else Style()),
        )
        if state.prompts.query.text:
            text.highlight_words([state.prompts.query.text], Style(reverse=True), case_sensitive=False)
        return text

    def on_click(self, event: events.Click) -> None:
        at = self.row_at(event)
        if at and at[0] >= len(self._heading):
            block = self.state.selection.resident.get(self._block_at(at[0])[0])
            if block is not None:
                self.state.select_block(block)

    @property
    def _gutter(self) -> int:
        return len(str(len(self.state.view.pool.blocks) - 1)) + 5

    def _block_at(self, index: int) -> tuple[int, int]:
        row = index - len(self._heading)
        position = bisect_right(self._ends, row)
        return position, row - (self._ends[position - 1] if position else 0)
