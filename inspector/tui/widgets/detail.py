"""What is selected: a prompt, cut at its block edges; a block; a run of blocks; or a finding."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable
from itertools import accumulate

from rich.style import Style
from rich.text import Text
from textual import events

from engine.cache.keys import blocks_for
from inspector.tui.cells import wrap, wrap_plain
from inspector.tui.facts.blocks import block_facts, run_facts
from inspector.tui.facts.finding import finding_facts
from inspector.tui.facts.fleet import fleet_facts
from inspector.tui.facts.layout import Fact
from inspector.tui.facts.prompt import prompt_facts
from inspector.tui.state import DashboardState
from inspector.tui.widgets.panel import Panel
from inspector.view.prompts import PromptView
from inspector.wording import visible

_PLACEHOLDERS = {
    "cache": "The selected prompt shows here: why it missed, its text cut at block edges, and its reply.",
    "fleet": "",
    "tree": "Select a run with ↓ or a click, to see its text, its blocks and where it forks.",
    "findings": "The selected finding shows here, with its evidence and its fix.",
}


class Detail(Panel):
    def __init__(self, board: DashboardState, id: str) -> None:
        super().__init__(board, id)
        # What is on show, to go back to the top when it changes.
        self._subject: Hashable = None
        self._heading: list[Text] = []
        self._prompt: PromptView | None = None
        # A long prompt would take seconds to cut whole, so a block counts as one line until it is scrolled to.
        self._cut_for: Hashable = None
        self._ids = array("I")
        self._lines: dict[int, list[str]] = {}
        self._heights: list[int] = []
        self._ends: list[int] = []

    def measure(self) -> int:
        board, palette, self._prompt = self.board, self.palette, None
        facts: Iterable[Fact] = ()
        if board.block is not None:
            self._show(board.block, f"Block b{board.block}", "esc returns")
            facts = block_facts(board, board.block, palette)
        elif board.mode == "tree":
            self._show(board.run_key, "Run of blocks" if not board.node or board.node.blocks else "Partition")
            facts = run_facts(board, board.node, palette) if board.node else ()
        elif board.mode == "fleet":
            self._show("fleet", "Duplicated prefixes")
            facts = fleet_facts(board, palette)
        elif board.mode == "findings":
            self._show(
                board.finding and board.finding.cause.title, board.finding.cause.title if board.finding else "Finding"
            )
            facts = finding_facts(board.finding, board.ranking.result, palette) if board.finding else ()
        elif prompt := board.prompt:
            title = f"{'Chain' if board.inferred else 'Prompt'} {prompt.id}" + (
                ": leading block missed" if prompt.leading_miss else ""
            )
            legend = "█ was cached ▒ stored" if board.inferred else "█ matched ▒ computed ░ partial"
            self._show(("prompt", prompt.id), title, legend)
            facts, self._prompt = prompt_facts(board, prompt, palette, roomy=self.line_width > 60), prompt
        else:
            self._show(None, "Prompt")
        self._heading = [line for fact in facts for line in self._wrapped(fact)]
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
        board, width = self.board, max(self.line_width - self._gutter, 8)
        step = board.block_size // (board.view.info.tokens_per_id if board.view.info else 1)
        if self._cut_for != (board.session, prompt.id, width):
            self._cut_for, self._ids, self._lines = (board.session, prompt.id, width), prompt.token_ids, {}
            self._heights = [1] * blocks_for(prompt.num_tokens, board.block_size)
            self._ends = list(range(1, len(self._heights) + 1))
        first = bisect_right(self._ends, self.top - len(self._heading))
        rows, known = 0, len(self._lines)
        for at in range(first, len(self._heights)):
            if at not in self._lines:
                text = visible(board.session.span(self._ids, at * step, (at + 1) * step))
                self._lines[at] = wrap_plain(text, width, self.app.console)
                self._heights[at] = len(self._lines[at])
            # The first may be partly above the top.
            rows += self._heights[at] if at > first else 0
            if rows >= self.page:
                break
        if len(self._lines) > known:
            self._ends = list(accumulate(self._heights))
        return self._ends[-1] if self._ends else 0

    def placeholder(self) -> Text:
        waiting = self.board.mode == "cache" and self.board.prompt_id is not None and not self.board.following
        words = (
            f"Prompt {self.board.prompt_id} is not there at this moment." if waiting else _PLACEHOLDERS[self.board.mode]
        )
        return Text(f"\n{words}", self.palette.muted)

    def row(self, index: int) -> Text:
        if index < len(self._heading):
            return self._heading[index]
        position, line = self._block_at(index)
        board, palette, prompt = self.board, self.palette, self._prompt
        assert prompt is not None
        if prompt.cached_tokens is None:
            glyph, style = "│", palette.faint
        elif position < prompt.cached_tokens // board.block_size:
            glyph, style = "█", palette.hit
        elif position < prompt.num_tokens // board.block_size:
            glyph, style = "▒", palette.computed
        else:
            glyph, style = "░", palette.muted
        where = f"b{board.resident[position]}" if position in board.resident else "-"
        text = Text.assemble(
            (f"{'' if line else where:>{self._gutter - 3}} ", palette.cached),
            (glyph + " ", style),
            # Alternate brightness, so that the edges show where blocks take several lines.
            (self._lines.get(position, [""])[line], palette.muted if position % 2 else Style()),
        )
        if board.query.text:
            text.highlight_words([board.query.text], Style(reverse=True), case_sensitive=False)
        return text

    def on_click(self, event: events.Click) -> None:
        at = self.row_at(event)
        if at and at[0] >= len(self._heading):
            block = self.board.resident.get(self._block_at(at[0])[0])
            if block is not None:
                self.board.select_block(block)

    @property
    def _gutter(self) -> int:
        return len(str(len(self.board.view.pool.blocks) - 1)) + 5

    def _block_at(self, index: int) -> tuple[int, int]:
        row = index - len(self._heading)
        position = bisect_right(self._ends, row)
        return position, row - (self._ends[position - 1] if position else 0)
