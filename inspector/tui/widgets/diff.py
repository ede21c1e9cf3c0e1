"""Two prompts side by side, by message, with their block edges and their first difference."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, zip_longest
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType

from inspector.runtime.wording import count, visible
from inspector.tui.cells import wrap
from inspector.tui.facts.call import comparison
from inspector.tui.legend import fitted
from inspector.tui.palette import BOLD
from inspector.tui.widgets.panel import Panel
from inspector.view.prompt_diff import LinePair, PromptDiff, Span

# A folded run of equal rows keeps this many at each end.
_CONTEXT = 2
_FIRST = "▶"
_NO_TEXT = " This log has no prompt text, so only counts and times can be compared."
# A row of each side, and whether anything differs in it.
_Pair = tuple[Text | None, Text | None, bool]


class Diff(Panel):
    PINNED = 2
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "unfold"),
        Binding("n", "turn(1)"),
        Binding("N", "turn(-1)"),
    ]

    diff: PromptDiff | None = None
    is_folded = True
    _laid_out_for: object = None

    def measure(self) -> int:
        state, task = self.state, self.state.tasks.diff
        pair = (state.compared.id, state.prompt.id) if state.compared and state.prompt else None
        self.diff = task.result if task.key == pair else None
        earlier = state.compared and state.watched.call(state.compared)
        if earlier and state.call and state.prompt and not state.prompt.queued.tokens:
            self.label(f"#{earlier.id} and #{state.call.id}")
            self.lines, self._laid_out_for = comparison(earlier, state.call, self.palette), None
            return len(self.lines)
        edges = "┊ block edge" if state.source.blocks else ""
        legend = (f"{_FIRST} first difference", "«» differs", edges, "⏎ line break")
        self.label(f"Diff of #{pair[0]} and #{pair[1]}" if pair else "Diff", fitted(self.line_width, *legend))
        if self.diff is None:
            return 0
        if self._laid_out_for != (layout := (self.diff, self.line_width, self.is_folded, self.palette)):
            self._laid_out_for, self.lines = layout, list(self._lay_out(self.diff))
            # If one prompt only extends the other, there is no first difference, so open at the added text.
            sign = "«" if self.diff.parts_at is None else _FIRST
            first = next((at for at, row in enumerate(self.lines) if sign in row.plain), len(self.lines))
            self.top = max(first - self.page // 3, 0)
        return len(self.lines)

    def action_unfold(self) -> None:
        self.is_folded ^= True
        self.sync()

    def action_turn(self, by: int) -> None:
        listed = [prompt.id for prompt in self.state.prompts.listed]
        if (selected := self.state.selection.prompt_id) in listed:
            self.state.select_prompt(listed[min(max(listed.index(selected) + by, 0), len(listed) - 1)])

    def placeholder(self) -> str:
        if not (prompt := self.state.prompt):
            return "\nSelect a prompt first. Press esc to go back."
        if self.state.compared:
            return "\nComparing…"
        return (
            f"\nNo earlier prompt in the list is like #{prompt.id}. To choose one, press esc, select it and "
            "press * to pin it. Then select the other, and press D."
        )

    def row(self, index: int) -> Text:
        if index >= 0:
            return self.lines[index]
        if self.diff is None:
            return Text(_NO_TEXT if index == -2 else "", self.palette.computed)
        (old, new), palette, shared = self.diff.sides, self.palette, self.diff.shared_tokens
        if index == -1:
            return self._beside(*(Text(f"#{side.request}", BOLD) for side in (old, new)))
        blocks = f" ({count(shared // self.state.block_size, 'full block')})" if self.state.source.blocks else ""
        if (prompt := self.state.prompt) and prompt.report:
            shared = prompt.report.as_billed(shared)
        hit = f" #{new.request} hit {prompt.cached_tokens or 0:,} of {prompt.num_tokens:,} tokens." if prompt else ""
        return Text(f" Shared start: {count(shared, 'token')}{blocks}.{hit}", palette.muted)

    @property
    def _column(self) -> int:
        return max((self.line_width - 4) // 2, 8)

    def _beside(self, left: Text | None, right: Text | None) -> Text:
        left = (left or Text()).copy()
        left.truncate(self._column, pad=True)
        return Text.assemble(" ", left, (" │ ", self.palette.edge), right or "")

    def _lay_out(self, diff: PromptDiff) -> Iterator[Text]:
        messages = [[pair for line in both.lines for pair in self._wrapped(diff, line)] for both in diff.messages]
        folds = self.is_folded and sum(len(pairs) + 1 for pairs in messages) > self.page
        for both, pairs in zip(diff.messages, messages, strict=True):
            titles = (Text(f"── {visible(title)} " if title else "", self.palette.accent) for title in both.titles)
            yield self._beside(*titles)
            for differs, run in groupby(pairs, key=lambda pair: pair[2]):
                rows = list(run)
                if folds and not differs and (hidden := len(rows) - 2 * _CONTEXT) > 1:
                    note = Text(f"⋯ {hidden:,} more rows the same", self.palette.faint)
                    rows[_CONTEXT:-_CONTEXT] = [(note, note, False)]
                yield from (self._beside(left, right) for left, right, _ in rows)

    def _wrapped(self, diff: PromptDiff, line: LinePair) -> Iterator[_Pair]:
        sides = (
            wrap(self._marked(diff, number, span, line.changes[number]), self._column, self.app.console) if span else []
            for number, span in enumerate(line.spans)
        )
        for pair in zip_longest(*sides):
            styles = (span.style for row in pair if row for span in row.spans)
            yield pair[0], pair[1], any(isinstance(style, Style) and style.bold for style in styles)

    def _marked(self, diff: PromptDiff, number: int, span: Span, changes: Sequence[Span]) -> Text:
        side, palette = diff.sides[number], self.palette
        changed = palette.computed + BOLD
        changes = [(start, end) for start, end in changes if start < end]
        opens, closes, edges = {start for start, _ in changes}, {end for _, end in changes}, set(side.edges_in(span))
        first = {diff.parts_at} if diff.parts_at is not None and span[0] <= diff.parts_at < span[1] else set()
        text, inside = Text(), False
        for start, end in pairwise([*sorted({*span, *opens, *closes, *edges, *first}), span[1]]):
            if inside and start in closes:
                text, inside = text.append("»", changed), False
            if start in edges:
                text.append("┊", palette.cached)
            if start in opens:
                text, inside = text.append("«", changed), True
            if start in first:
                text.append(_FIRST, palette.accent + BOLD)
            text.append(visible(side.text[start:end]), changed if inside else None)
        return text
