"""Every prompt, with its matched blocks and first-token time."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.style import Style
from rich.text import Text

from engine import events as ev
from inspector.runtime.wording import block_ranges, loading_text, milliseconds, tenant_name, visible
from inspector.tui.bars import blocks_text
from inspector.tui.cells import shortened
from inspector.tui.legend import fitted
from inspector.tui.widgets.panel import ListPanel
from inspector.view.new_text import new_text
from inspector.view.prompts import PromptView, server_blocks
from inspector.view.search import STATES, Order

_ROOMY = 58
# The text and the cause get this much before the bar grows.
_WORDS_WIDTH = 32
_LEAST_TEXT = 12
_LISTED_BLOCKS = 64
_LOADING_BAR = 30
_STATUSES = {"queued": "queued", "preempted": "preempted", "cancelled": "cancelled", "lost": "end not seen"}


class Prompts(ListPanel):
    PINNED = 1
    has_server_blocks = False
    digits = count_digits = 1
    tenant_width = 0

    def measure(self) -> int:
        state, listed = self.state, self.state.prompts.listed
        latest = [*listed[self.top : self.top + self.page], *listed[-self.page :]]
        title = self._title("Prompts" if state.source.requests else "Stored chains", "leading-block misses only")
        self.label(title, fitted(self.line_width, *self._counts(latest)))
        # These only grow, so that the columns hold still.
        tenants = (min(max(cell_len(tenant_name(prompt.salt)), 6), 8) + 1 for prompt in latest if prompt.salt)
        self.tenant_width = max([self.tenant_width, *tenants])
        self.has_server_blocks |= any(prompt.reported and prompt.reported.server_blocks for prompt in latest)
        most = max((prompt.num_tokens // state.block_size for prompt in latest), default=0)
        self.count_digits = max(self.count_digits, 2, len(str(most)))
        self.digits = max(self.digits, 2, *(len(str(prompt.id)) for prompt in latest))
        return len(listed)

    def _title(self, noun: str, misses: str) -> str:
        state, prompts = self.state, self.state.prompts
        parts = (
            state.scope.title if state.scope else "",
            misses if prompts.misses_only else "",
            visible(prompts.query.source),
            "" if prompts.order is Order.ARRIVAL else f"by {prompts.order.value}",
        )
        filters = ", ".join(filter(None, parts))
        return f"{noun}: {filters}" if filters else noun

    def _counts(self, latest: Sequence[PromptView]) -> list[str]:
        state, view, prompts = self.state, self.state.view, self.state.prompts
        counts = []
        if prompts.filtered or state.scope:
            counts.append(f"{len(prompts.listed):,} of {len(view.prompts):,}{'…' if prompts.searching.busy else ''}")
        elif view.num_prompts and not state.source.calls:
            counts.append(f"! leading block missed: {view.leading_misses:,} of {view.num_prompts:,}")
        if len(view.prompts) < view.num_prompts:
            counts.append(f"last {len(view.prompts):,} kept")
        if not state.selection.following and not state.lesson_lock:
            counts.append("f follows the newest")
        if any(prompt.early_break for prompt in latest):
            counts.insert(1, "» early break")
        return counts

    def cursor(self) -> int | None:
        listed, prompt = self.state.prompts.listed, self.state.prompt
        return next((row for row in range(len(listed) - 1, -1, -1) if listed[row] is prompt), None)

    def choose(self, row: int) -> None:
        self.state.select_prompt(self.state.prompts.listed[row].id)

    def action_last(self) -> None:
        if self.state.time.past or self.state.prompts.order is not Order.ARRIVAL:
            super().action_last()
        else:
            self.state.follow()

    def placeholder(self) -> Text | str:
        view, palette = self.state.view, self.palette
        if self.state.lesson_lock and view.info and not view.prompts:
            return "\nThe lesson's prompts show here. Make your prediction, then press →."
        if self.state.time.past and not view.prompts and not self.state.lesson_lock:
            return "\nNo prompt had come by this moment. Press → to step on, or f for live."
        if view.failure:
            return "\nNo prompts: the engine has stopped. Press q to quit."
        if view.info is None and self.state.sender is None:
            return "\nWaiting for the first events."
        if view.info is None:
            text = Text.assemble("\n", (visible(self.state.watched.title), "bold"), "\n")
            text.append(loading_text(view.loading) + "…\n", palette.muted)
            if view.loading.total_bytes:
                done = min(_LOADING_BAR * view.loading.done_bytes // view.loading.total_bytes, _LOADING_BAR)
                text.append("━" * done, palette.cached).append("─" * (_LOADING_BAR - done), palette.faint)
            return text
        if self.state.prompts.query.source:
            is_searching = self.state.prompts.searching.busy
            words = "Searching…" if is_searching else "No prompt matches. Press esc to see every prompt."
            causes = ", ".join(sorted(set(map(self.state.watched.cause_name, view.prompts.values())) - {""})) or "none"
            known = {"cause": f"The causes so far: {causes}.", "state": f"The states: {', '.join(STATES)}."}
            hints = (known[name] for name, _ in self.state.prompts.query.filters if name in known)
            return "\n" + " ".join([words, *hints])
        if self.state.prompts.misses_only:
            return "\nNo leading block has missed. Press m to see every prompt."
        next_step = "Press i to type one." if self.state.sender else "They show here as the server gets them."
        return f"\nNo prompts yet. {next_step}"

    def row(self, index: int) -> Text:
        state, palette, width = self.state, self.palette, self.line_width
        roomy = width >= _ROOMY
        tenant_width = self.tenant_width if roomy else 0
        count_width = 2 * self.count_digits + 1
        time_width = 6 if state.source.predicts else 8 if state.source.first_token_times else 7
        # The cursor, the flag, and the gaps between the columns.
        spare = width - (self.digits + tenant_width + count_width + time_width + 7)
        bar_width = min(max(spare - _WORDS_WIDTH, 4), 16)
        room = spare - bar_width
        if index < 0:
            unit = ("blocks" if state.source.blocks else "tokens") if bar_width + count_width > 12 else ""
            titles = f" {'#':>{self.digits}} {'tenant'[:tenant_width]:<{tenant_width}}  "
            titles += f"{unit:<{bar_width + count_width - 6}}{self._matched} {self._figure_title():>{time_width}} "
            words, cause = (
                "server's blocks" if self.has_server_blocks else "text",
                "cause of miss" if roomy else "cause",
            )
            return Text(f"{titles}{words} {cause:>{max(room - len(words) - 1, 0)}}", palette.muted)
        prompt, block = state.prompts.listed[index], state.selection.block
        bar, matched = self._blocks(prompt, bar_width)
        tenant = shortened(tenant_name(prompt.salt), tenant_width - 1) if tenant_width else ""
        flag = "! " if prompt.leading_miss else "» " if prompt.early_break else "  "
        return self.marked_row(
            (f"{prompt.id:>{self.digits}}", self._colour(prompt)),
            ("*" if prompt.id == state.selection.pinned else " ", palette.accent),
            (set_cell_size(tenant, tenant_width), palette.accent if prompt.salt else palette.muted),
            (flag, palette.miss if state.watched.losses(prompt) else palette.muted),
            bar,
            f" {matched:>{count_width}} {self._figure(prompt):>{time_width}} ",
            self._words(prompt, room),
            selected=prompt.id == state.selection.prompt_id and block is None,
            lit=block is not None and prompt.id in state.view.pool.blocks[block].holders,
        )

    def _colour(self, prompt: PromptView) -> Style:
        """As its blocks have in the map: bright while it runs."""
        if prompt.colour is None:
            return Style()
        colour = self.palette.prefixes[prompt.colour]
        return colour.held if prompt.active else colour.ink

    def _words(self, prompt: PromptView, room: int) -> Text:
        """What is new in its text, and at the right the cause of its miss. In little room, the cause is one word."""
        note, words = self._note(prompt), Text(visible(new_text(prompt.request)[: room + 1]) if prompt.request else "")
        if prompt.reported and self.has_server_blocks:
            words = self._on_server(prompt.reported)
        if words and room - len(note) < _LEAST_TEXT and prompt.status not in (*_STATUSES, "refused", "error"):
            is_loss = note.style == self.palette.miss
            note.plain = (self.state.watched.cause_label(prompt) or note.plain) if is_loss else ""
        words.truncate(max(room - len(note) - 1, 1) if note else room, overflow="ellipsis", pad=True)
        return Text.assemble(words, " ", note) if note else words

    def _on_server(self, reported: ev.RequestReported) -> Text:
        """Who evicted the missed block, and the server's block numbers, without the `b` that marks predicted blocks."""
        palette, (hit, stored) = self.palette, server_blocks(reported, self.state.block_size)
        text = Text() if reported.evicted_by is None else Text(f" lost to #{reported.evicted_by},", palette.miss)
        for name, blocks, style in (("hit", hit, palette.hit), ("stored", stored, palette.computed)):
            if blocks:
                more = "…" if len(blocks) > _LISTED_BLOCKS else ""
                text.append(f" {name} {block_ranges(blocks[:_LISTED_BLOCKS], prefix='')}{more}", style)
        return text

    @property
    def _matched(self) -> str:
        return "predict" if self.state.source.predicts else "matched" if self.state.source.requests else " cached"

    def _figure_title(self) -> str:
        if self.state.source.predicts:
            return "server"
        return "tokens" if not self.state.source.first_token_times else "TTFT"

    def _figure(self, prompt: PromptView) -> str:
        """Its first-token time; or the blocks that its server reported; or, with neither, its length."""
        if not self.state.source.first_token_times:
            return f"{prompt.num_tokens:,}"
        if prompt.reported:
            cached = prompt.reported.cached_tokens
            differs = "" if cached == prompt.cached_tokens else "≠ "
            return "?" if cached is None else f"{differs}{cached // self.state.block_size}"
        return milliseconds(prompt.ttft_ms) if prompt.ttft_ms is not None else "…" if prompt.active else "-"

    def _blocks(self, prompt: PromptView, width: int) -> tuple[Text, str]:
        palette, size = self.palette, self.state.block_size
        if prompt.cached_tokens is None:
            return Text(" " * width), "-"
        bar = blocks_text(prompt.cached_tokens, prompt.num_tokens, size, palette, width)
        bar.align("left", width)
        return bar, f"{prompt.cached_tokens // size}/{prompt.num_tokens // size}"

    def _note(self, prompt: PromptView) -> Text:
        palette = self.palette
        if prompt.status in ("refused", "error"):
            note, style = str(prompt.status), palette.miss
        elif label := self.state.watched.cause_name(prompt):
            note, style = label, palette.miss if self.state.watched.losses(prompt) else palette.muted
        elif prompt.reported and prompt.reported.evicted_block is not None:
            # Traffic or a reset that did not pass the proxy took its blocks.
            note, style = "cleared" if prompt.reported.cleared else "eviction", palette.miss
        else:
            note, style = _STATUSES.get(prompt.status) or self.state.watched.why_computed(prompt), palette.muted
        return Text(note, style)
