"""Every call to a hosted cache, with what it read, wrote and cost; and the entries that those calls keep alive."""

import math
from collections.abc import Sequence

from rich.text import Text

from inspector.runtime.wording import dollars, short_number, span, visible
from inspector.tui.bars import call_bar
from inspector.tui.facts.call import clock_time, conversation_text
from inspector.tui.legend import fitted
from inspector.tui.widgets.panel import ListPanel
from inspector.tui.widgets.prompts import Prompts
from inspector.view.calls import Call
from inspector.view.new_text import new_text
from inspector.view.prompts import PromptView

_ROOMY = 110
# An entry turns amber with this share of its life left.
_SOON = 0.2
# A longer gap is worth a remark.
_PAUSE_SECONDS = 120


class Calls(Prompts):
    label_width = 3
    # The prompt that fills a bar.
    longest = 1

    def measure(self) -> int:
        state, listed = self.state, self.state.prompts.listed
        self.fit(max((self.screen.size.height - 13) * 2 // 3, 3))
        shown = [*listed[self.top : self.top + self.page], *listed[-self.page :]]
        calls = list(filter(None, map(state.watched.call, shown)))
        # These only grow, so that the columns hold still.
        self.digits = max([self.digits, 2, *(len(str(prompt.id)) for prompt in shown)])
        self.label_width = max([self.label_width, *(len(call.conversation.label) for call in calls)])
        self.longest = max([self.longest, *(call.counts.prompt for call in calls)])
        legend = "█ read  ▒ written  ░ plain  ✕ break"
        self.label(self._title("Calls", "breaks only"), fitted(self.line_width, legend, *self._counts(())))
        return len(listed)

    def reveal(self, row: int) -> None:
        # A call is read against the one before it.
        super().reveal(max(row - 1, 0))
        super().reveal(row)

    def placeholder(self) -> Text | str:
        state = self.state
        if state.prompts.misses_only:
            return "\nNo call has broken the cache. Press m to see every call."
        if state.view.info is None and not state.view.failure:
            return "\nLoading…"
        return (
            super().placeholder()
            if state.view.prompts or state.view.failure
            else "\nNo calls yet. Each shows here as it is made."
        )

    def row(self, index: int) -> Text:
        palette, is_roomy = self.palette, self.line_width >= _ROOMY
        bar_width, width = (24, 9) if is_roomy else (9, 6)
        if index < 0:
            titles = f" {'#':>{self.digits}}  {'who':<{self.label_width}} {'time':<8} {'prompt':<{bar_width}}"
            figures = f"{'read':>{width}}{'written' if is_roomy else 'write':>{width}}{'plain':>{width}}{'cost':>8}"
            return Text(titles + figures, palette.muted)
        prompt = self.state.prompts.listed[index]
        selection, call = self.state.selection, self.state.watched.call(prompt)
        number = Text.assemble(f"{prompt.id:>{self.digits}}", ("* " if prompt.id == selection.pinned else "  "))
        text = self.marked_row(number, selected=prompt.id == selection.prompt_id)
        if call is None:
            words = "waiting for its reply…" if prompt.active else prompt.message or prompt.status
            return text.append(visible(words), palette.muted if prompt.active else palette.miss)
        counts, figure = call.counts, "{:,}".format if is_roomy else short_number
        text.append(conversation_text(call.conversation, palette, self.label_width))
        text.append(f" {clock_time(call.time):<8} ", palette.muted)
        text.append(call_bar(counts, math.ceil(bar_width * counts.prompt / self.longest), palette, bar_width))
        plain = counts.prompt - counts.read - counts.written
        for tokens, style in ((counts.read, palette.hit), (counts.written, palette.computed), (plain, palette.muted)):
            text.append(f"{figure(tokens) if counts.prompt else '?':>{width}}", style if tokens else palette.faint)
        cost = "-" if call.cost is None else f"${call.cost:,.3f}"
        text.append(f"{cost:>8} ", palette.miss if call.broke else None)
        return text.append(self._remark(prompt, call, is_roomy=is_roomy))

    def _remark(self, prompt: PromptView, call: Call, *, is_roomy: bool) -> Text:
        palette, request = self.palette, prompt.request
        if broke := call.broke:
            cause, price = broke.losses[0].cause, f"+{dollars(broke.cost)} " if broke.cost and is_roomy else ""
            return Text.assemble((f"✕ {price}{cause.title if is_roomy else cause.name}", palette.miss))
        words = new_text(request)[: self.line_width] if request else ""
        previous = self.state.watched.calls.previous(call)
        if not words and (previous is None or previous.model != call.model):
            words = call.model or ""
        elif not words and previous and call.time and previous.time and call.time - previous.time >= _PAUSE_SECONDS:
            words = f"after {span(call.time - previous.time)}"
        return Text.assemble((f"  {visible(words)}", palette.muted))


class Entries(ListPanel):
    """One for each conversation. The live ones come first, in an order that holds still."""

    PLACEHOLDER = "Nothing is cached yet."

    calls: Sequence[Call] = ()
    now: float | None = None

    def measure(self) -> int:
        self.now = self.state.log_time
        calls = [call for call in self.state.tally.latest.values() if call.entry_tokens]
        live = sorted((call for call in calls if not self._has_expired(call)), key=lambda call: call.conversation)
        self.calls = live + sorted(filter(self._has_expired, calls), key=lambda call: -call.event)
        self.fit(min(max(len(calls), 2), self.screen.size.height // 7))
        clock = "" if self.now is None else f"at {clock_time(self.now)} UTC"
        self.label(f"Live entries: {len(live):,}", fitted(self.line_width, "tokens, and time left", clock))
        return len(self.calls)

    def _has_expired(self, call: Call) -> bool:
        return (call.seconds_left(self.now) or 0) < 0

    def cursor(self) -> int | None:
        selected = self.state.call and self.state.call.conversation
        return next((row for row, call in enumerate(self.calls) if call.conversation == selected), None)

    def settle(self) -> None:
        if self.has_focus:
            super().settle()

    def choose(self, row: int) -> None:
        if self.calls[row].id in self.state.view.prompts:
            self.state.select_prompt(self.calls[row].id)

    def row(self, index: int) -> Text:
        call, palette, left = self.calls[index], self.palette, self.calls[index].seconds_left(self.now)
        text = self.marked_row(
            conversation_text(call.conversation, palette, 4),
            f"{short_number(call.entry_tokens):>6} ",
            selected=self.has_focus and index == self.cursor(),
        )
        width = min(max(self.line_width - 20, 4), 16)
        if left is None or not call.lifetime:
            text.append(f"{'expiry unknown':<{width + 7}}", palette.muted)
        elif left < 0:
            word = "expired?" if call.may_outlive else "expired"
            text.append(f"{'╌' * (width + 6 - len(word))} {word}", palette.faint)
        else:
            style = palette.computed if left < _SOON * call.lifetime else palette.hit
            filled, (minutes, seconds) = math.ceil(width * left / call.lifetime), divmod(math.ceil(left), 60)
            text.append("━" * filled, style).append("╌" * (width - filled), palette.faint)
            text.append(f"{minutes:>4}:{seconds:02}", style)
        if self.line_width > width + 30:
            text.append(f"  {visible(call.model or '')}", palette.muted)
        return text
