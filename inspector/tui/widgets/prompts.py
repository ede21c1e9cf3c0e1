"""Every prompt, with its matched blocks and first-token time."""

from rich.cells import set_cell_size
from rich.text import Text

from engine.text.chat import Chat
from inspector.live.leading_miss import miss_label
from inspector.live.prompts import PromptView
from inspector.logs.request import Request
from inspector.logs.request import Text as RawText
from inspector.tui.widgets.panel import ListPanel
from inspector.wording import block_bar, loading_text, milliseconds, tenant_name, visible

_ROOMY = 58
_WITH_TEXT = 76
_LOADING_BAR = 30


class Prompts(ListPanel):
    PINNED = 1
    has_tenants = False
    count_digits = 1
    revealed: tuple[int | None, int] = (None, 0)

    def measure(self) -> int:
        board, view = self.board, self.board.view
        self.border_title = "Prompts: leading-block misses only" if board.misses_only else "Prompts"
        counts = [f"! leading miss: {view.leading_misses:,} of {view.num_prompts:,}"] if view.num_prompts else []
        if len(view.prompts) < view.num_prompts:
            counts.append(f"last {len(view.prompts):,} kept")
        if not board.following:
            counts.append("f follows")
        self.border_subtitle = " · ".join(counts)
        self.has_tenants = any(prompt.salt for prompt in board.listed)
        self.count_digits = len(str(max((len(p.token_ids) for p in board.listed), default=0) // board.block_size))
        return len(board.listed)

    def sync(self) -> None:
        super().sync()
        # Scroll only when the selection moves, so that the list holds still under a reader.
        at = (self.cursor(), self.page)
        if at[0] is not None and at != self.revealed:
            self.reveal(at[0])
        self.revealed = at

    def cursor(self) -> int | None:
        return next((row for row, p in enumerate(self.board.listed) if p.id == self.board.prompt_id), None)

    def choose(self, row: int) -> None:
        self.board.select_prompt(self.board.listed[row].id)

    def action_last(self) -> None:
        self.board.follow()

    def placeholder(self) -> Text:
        view, palette = self.board.view, self.palette
        if view.failure:
            return Text("\nNo prompts: the engine has stopped. Press q to quit.", palette.muted)
        if view.info is None:
            text = Text.assemble("\n", (visible(self.board.session.config.model), "bold"), "\n")
            text.append(loading_text(view.loading) + "…\n", palette.muted)
            if view.loading.total_bytes:
                done = min(_LOADING_BAR * view.loading.done_bytes // view.loading.total_bytes, _LOADING_BAR)
                text.append("━" * done, palette.cached).append("─" * (_LOADING_BAR - done), palette.faint)
            return text
        if self.board.misses_only:
            return Text("\nNo leading block has missed. Press m to see every prompt.", palette.muted)
        return Text("\nNo prompts yet. Press i to type one.", palette.muted)

    def row(self, index: int) -> Text:
        width, palette = self.line_width, self.palette
        digits = max(len(str(self.board.view.num_prompts)), 2)
        roomy = width >= _ROOMY
        # Where room is short, the blocks get what a column of one tenant would take.
        tenant_width = 8 if roomy else 6 if self.has_tenants else 0
        count_width, time_width = max(2 * self.count_digits + 1, 8 if roomy else 5), 12 if roomy else 8
        # The cursor, flag, note and the gaps between them.
        fixed = digits + tenant_width + count_width + time_width + 15
        bar_width = max(min(width - fixed, 16), 3)
        if index < 0:
            return Text(
                f" {'#':>{digits}} {'tenant'[:tenant_width]:<{tenant_width}}   "
                f"{'blocks' if bar_width + count_width > 12 else '':<{bar_width + count_width - 6}}matched "
                f"{'first token' if roomy else 'TTFT':>{time_width}}",
                palette.muted,
            )
        prompt = self.board.listed[index]
        selected = prompt.id == self.board.prompt_id
        bar, matched = self._blocks(prompt, bar_width)
        first_token = milliseconds(prompt.ttft_ms) if prompt.ttft_ms is not None else "…" if prompt.active else "-"
        text = Text.assemble(
            ("▸" if selected else " ", palette.cached),
            f"{prompt.id:>{digits}} ",
            (
                set_cell_size(tenant_name(prompt.salt), tenant_width),
                palette.accent if prompt.salt else palette.muted,
            ),
            (" ! " if prompt.leading_miss else "   ", palette.miss),
            bar,
            f" {matched:>{count_width}} {first_token:>{time_width}} ",
            self._note(prompt),
            style=palette.cursor if selected else "",
        )
        if width >= _WITH_TEXT and (request := self.board.session.requests.get(prompt.id)):
            text.append(" " + visible(_last_words(request, width)), palette.muted)
        return text

    def _blocks(self, prompt: PromptView, width: int) -> tuple[Text, str]:
        palette, size = self.palette, self.board.block_size
        if prompt.cached_tokens is None:
            return Text(" " * width), "-"
        matched = prompt.cached_tokens // size
        full, rest = divmod(len(prompt.token_ids), size)
        hit, computed, partial = block_bar(matched, full, bool(rest), width)
        bar = Text.assemble((hit, palette.hit), (computed, palette.computed), (partial, palette.faint))
        bar.align("left", width)
        return bar, f"{matched}/{full}"

    def _note(self, prompt: PromptView) -> Text:
        palette = self.palette
        if prompt.status in ("refused", "error", "lost"):
            note, style = str(prompt.status), palette.miss
        elif prompt.status in ("queued", "preempted", "cancelled"):
            note, style = (
                {"preempted": "preempt", "cancelled": "cancel"}.get(prompt.status, "queued"),
                palette.computed,
            )
        elif prompt.leading_miss:
            note, style = miss_label(prompt.leading_miss), palette.miss
        else:
            note, style = "running" if prompt.active else "", palette.muted
        return Text(f"{note:<7}", style)


def _last_words(request: Request, length: int) -> str:
    """The end of a prompt is what tells it from its neighbours."""
    match request.prompt:
        case Chat(messages) if messages:
            text = messages[-1].get("content")
        case RawText(text):
            pass
        case _:
            return ""
    if isinstance(text, list) and text and isinstance(text[-1], dict):
        text = text[-1].get("text")
    return text.rstrip().rpartition("\n")[2][:length] if isinstance(text, str) else ""
