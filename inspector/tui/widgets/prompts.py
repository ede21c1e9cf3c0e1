"""Every prompt, with its matched blocks and first-token time."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from engine.text.chat import Chat
from inspector.diagnosis.document import split_cue
from inspector.logs.request import Request
from inspector.logs.request import Text as RawText
from inspector.sources.backends import NO_MODEL
from inspector.sources.proxy.predictor import PREDICTED
from inspector.tui.bars import blocks_text
from inspector.tui.widgets.panel import ListPanel
from inspector.view.case import FIXED
from inspector.view.prompts import PromptView
from inspector.view.search import STATES, cause_label
from inspector.wording import loading_text, milliseconds, tenant_name, visible

_ROOMY = 58
_WITH_TEXT = 76
_LOADING_BAR = 30
_STATUSES = {"queued": "queued", "preempted": "preempt", "cancelled": "cancel", "lost": "lost"}


class Prompts(ListPanel):
    PINNED = 1
    has_tenants = False
    digits = count_digits = 1
    # What stands in place of the first-token time, where that is not measured.
    column = ""

    def measure(self) -> int:
        board, view = self.board, self.board.view
        title = ["leading-block misses only"] * board.misses_only + [visible(board.query.source)] * bool(
            board.query.source
        )
        title += [f"by {board.order}"] * (board.order != "arrival")
        if board.filtered:
            counts = [f"{len(board.listed):,} of {len(view.prompts):,}" + "…" * board.searching.busy]
        else:
            counts = [f"! leading miss: {view.leading_misses:,} of {view.num_prompts:,}"] if view.num_prompts else []
        if len(view.prompts) < view.num_prompts:
            counts.append(f"last {len(view.prompts):,} kept")
        if not board.following and not board.locked:
            counts.append("f follows")
        self.label(
            ("Stored chains" if board.inferred else "Prompts") + (": " if title else "") + ", ".join(title),
            " · ".join(counts),
        )
        # These only grow, so that the columns hold still.
        latest = [*board.listed[self.top : self.top + self.page], *board.listed[-self.page :]]
        self.has_tenants |= any(prompt.salt for prompt in latest)
        most = max((prompt.num_tokens // board.block_size for prompt in latest), default=0)
        self.count_digits = max(self.count_digits, len(str(most)))
        self.digits = max(self.digits, 2, *(len(str(prompt.id)) for prompt in latest))
        device = view.info.device if view.info else ""
        self.column = "server" if device == PREDICTED else "tokens" if device == NO_MODEL or board.inferred else ""
        return len(board.listed)

    def cursor(self) -> int | None:
        listed, prompt = self.board.listed, self.board.prompt
        return next((row for row in range(len(listed) - 1, -1, -1) if listed[row] is prompt), None)

    def choose(self, row: int) -> None:
        self.board.select_prompt(self.board.listed[row].id)

    def action_last(self) -> None:
        if self.board.past or self.board.order != "arrival":
            super().action_last()
        else:
            self.board.follow()

    def placeholder(self) -> Text:
        view, palette = self.board.view, self.palette
        if self.board.locked and view.info and not view.prompts:
            return Text("\nThe lesson's prompts show here. Make your prediction, then press →.", palette.muted)
        if self.board.past and not view.prompts and not self.board.locked:
            return Text("\nNo prompt had come by this moment. Press → to step on, or f for live.", palette.muted)
        if view.failure:
            return Text("\nNo prompts: the engine has stopped. Press q to quit.", palette.muted)
        if view.info is None and self.board.sender is None:
            return Text("\nWaiting for the first events.", palette.muted)
        if view.info is None:
            text = Text.assemble("\n", (visible(self.board.session.title), "bold"), "\n")
            text.append(loading_text(view.loading) + "…\n", palette.muted)
            if view.loading.total_bytes:
                done = min(_LOADING_BAR * view.loading.done_bytes // view.loading.total_bytes, _LOADING_BAR)
                text.append("━" * done, palette.cached).append("─" * (_LOADING_BAR - done), palette.faint)
            return text
        if self.board.query.source:
            words = "Searching…" if self.board.searching.busy else "No prompt matches. Press esc to see every prompt."
            causes = ", ".join(sorted({cause_label(prompt) for prompt in view.prompts.values()} - {""})) or "none"
            known = {"cause": f"The causes so far: {causes}.", "state": f"The states: {', '.join(STATES)}."}
            hints = (known[name] for name, _ in self.board.query.filters if name in known)
            return Text("\n" + " ".join([words, *hints]), palette.muted)
        if self.board.misses_only:
            return Text("\nNo leading block has missed. Press m to see every prompt.", palette.muted)
        next_step = "Press i to type one." if self.board.sender else "They show here as the server gets them."
        return Text(f"\nNo prompts yet. {next_step}", palette.muted)

    def row(self, index: int) -> Text:
        width, palette = self.line_width, self.palette
        digits = self.digits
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
                f"{'blocks' if bar_width + count_width > 12 else '':<{bar_width + count_width - 6}}{self._matched} "
                f"{self.column or ('first token' if roomy else 'TTFT'):>{time_width}} cause",
                palette.muted,
            )
        prompt = self.board.listed[index]
        selected = prompt.id == self.board.prompt_id
        bar, matched = self._blocks(prompt, bar_width)
        first_token = milliseconds(prompt.ttft_ms) if prompt.ttft_ms is not None else "…" if prompt.active else "-"
        if self.column == "tokens":
            first_token = f"{prompt.num_tokens:,}"
        elif self.column and (reported := prompt.reported):
            cached = reported.cached_tokens
            first_token = (
                "?"
                if cached is None
                else "≠ " * (cached != prompt.cached_tokens) + str(cached // self.board.block_size)
            )
        text = Text.assemble(
            ("▸" if selected else " ", palette.cached),
            f"{prompt.id:>{digits}} ",
            (
                _fitted(tenant_name(prompt.salt), tenant_width),
                palette.accent if prompt.salt else palette.muted,
            ),
            (" ! " if prompt.leading_miss else "   ", palette.miss),
            bar,
            f" {matched:>{count_width}} {first_token:>{time_width}} ",
            self._note(prompt),
            style=palette.cursor if selected else "",
        )
        if width >= _WITH_TEXT and prompt.case:
            text.append(" " + visible(_last_words(prompt.case.prompt.request, width)), palette.muted)
        return text

    @property
    def _matched(self) -> str:
        return "predict" if self.column == "server" else " cached" if self.board.inferred else "matched"

    def _blocks(self, prompt: PromptView, width: int) -> tuple[Text, str]:
        palette, size = self.palette, self.board.block_size
        if prompt.cached_tokens is None:
            return Text(" " * width), "-"
        bar = blocks_text(prompt.cached_tokens, prompt.num_tokens, size, palette, width)
        bar.align("left", width)
        return bar, f"{prompt.cached_tokens // size}/{prompt.num_tokens // size}"

    def _note(self, prompt: PromptView) -> Text:
        palette = self.palette
        if prompt.status in ("refused", "error"):
            note, style = str(prompt.status), palette.miss
        elif self.board.explains and (label := cause_label(prompt)):
            note, style = label, palette.miss if prompt.case and prompt.case.reasons else palette.muted
        else:
            note, style = _STATUSES.get(prompt.status, ""), palette.muted
        return Text(f"{note:<7}", style)


def _fitted(name: str, width: int) -> str:
    return set_cell_size(name, width) if cell_len(name) <= width or not width else set_cell_size(name, width - 1) + "…"


def _last_words(request: Request, length: int) -> str:
    """The end of a prompt is what tells it from its neighbours."""
    if request.place.file == FIXED:
        return f"#{request.place.line}, fixed"
    match request.prompt:
        case Chat(messages) if messages:
            text = messages[-1].get("content")
        case RawText(raw):
            text = split_cue(raw)[0]
        case _:
            return ""
    if isinstance(text, list) and text and isinstance(text[-1], dict):
        text = text[-1].get("text")
    return text.rstrip().rpartition("\n")[2][:length] if isinstance(text, str) else ""
