"""The selected prompt, cut at block edges, with its reply; or the selected block."""

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events

from inspector.live.leading_miss import miss_sentence
from inspector.live.prompts import PromptView
from inspector.logs.request import TYPED
from inspector.tui.widgets.panel import Panel
from inspector.wording import count, duration, milliseconds, tenant_name, visible

# Cutting a longer prompt into lines would stall the screen.
_SHOWN_TOKENS = 32_768
_STATUS = {
    "queued": "Waiting for blocks, or for its turn.",
    "preempted": "Preempted: it gave up its blocks, and resumes when there is room.",
    "cancelled": "Cancelled.",
    "lost": "The engine's events stopped before it ended.",
}


class Detail(Panel):
    # What is on show, to go back to the top when it changes.
    subject: tuple[int | None, int | None] = (None, None)
    heading: Sequence[Text] = ()
    # Each block's text in lines, and the row after each block. Cut once for each prompt and width.
    cut_for: tuple[int, int] | None = None
    blocks: Sequence[list[str]] = ()
    ends: Sequence[int] = ()

    def measure(self) -> int:
        board, prompt = self.board, self.board.prompt
        subject = (None, board.block) if board.block is not None else (board.prompt_id, None)
        if subject != self.subject:
            self.subject = subject
            self.scroll_to(y=0, animate=False, immediate=True, force=True)
        self.border_subtitle = ""
        if board.block is not None:
            self.border_title, self.border_subtitle = f"Block b{board.block}", "esc returns"
            return self._set_heading(self._block_facts(board.block))
        if prompt is None:
            self.border_title = "Prompt"
            return 0
        self.border_title = f"Prompt {prompt.id}" + (": leading block missed" if prompt.leading_miss else "")
        self.border_subtitle = "█ matched ▒ computed ░ partial"
        self._cut(prompt)
        return self._set_heading(self._prompt_facts(prompt)) + (self.ends[-1] if self.ends else 0)

    def placeholder(self) -> Text:
        return Text("\nThe selected prompt shows here, cut at its block edges, with its reply.", self.palette.muted)

    def row(self, index: int) -> Text:
        if index < len(self.heading):
            return Text(" ") + self.heading[index]
        position, line = self._block_at(index)
        board, palette, prompt = self.board, self.palette, self.board.prompt
        assert prompt is not None
        if prompt.cached_tokens is None:
            glyph, style = "│", palette.faint
        elif position < prompt.cached_tokens // board.block_size:
            glyph, style = "█", palette.hit
        elif position < len(prompt.token_ids) // board.block_size:
            glyph, style = "▒", palette.computed
        else:
            glyph, style = "░", palette.muted
        where = f"b{board.resident[position]}" if position in board.resident else "-"
        return Text.assemble(
            (f"{'' if line else where:>{self._gutter - 3}} ", palette.cached),
            (glyph + " ", style),
            # Alternate brightness, so that the edges show where blocks take several lines.
            (self.blocks[position][line], palette.muted if position % 2 else Style()),
        )

    def on_click(self, event: events.Click) -> None:
        at = self.row_at(event)
        if at and at[0] >= len(self.heading):
            block = self.board.resident.get(self._block_at(at[0])[0])
            if block is not None:
                self.board.select_block(block)

    @property
    def _gutter(self) -> int:
        return len(str(len(self.board.view.pool.blocks))) + 5

    def _block_at(self, index: int) -> tuple[int, int]:
        row = index - len(self.heading)
        position = bisect_right(self.ends, row)
        return position, row - (self.ends[position - 1] if position else 0)

    def _cut(self, prompt: PromptView) -> None:
        width = max(self.size.width - 1 - self._gutter, 8)
        if self.cut_for != (prompt.id, width):
            self.cut_for = (prompt.id, width)
            texts = self.board.tokenizer.block_texts(prompt.token_ids[:_SHOWN_TOKENS], self.board.block_size)
            self.blocks = [self._wrap(visible(text), width) for text in texts]
            self.ends = list(accumulate(map(len, self.blocks)))

    def _wrap(self, text: str, width: int) -> list[str]:
        return [text] if cell_len(text) <= width else [line.plain for line in Text(text).wrap(self.app.console, width)]

    def _set_heading(self, facts: Iterator[Text]) -> int:
        width = max(self.size.width - 2, 8)
        self.heading = [line for fact in facts for line in fact.wrap(self.app.console, width)]
        return len(self.heading)

    def _prompt_facts(self, prompt: PromptView) -> Iterator[Text]:
        palette = self.palette
        tokens = count(len(prompt.token_ids), "token")
        facts = [tokens if prompt.cached_tokens is None else f"{prompt.cached_tokens:,} of {tokens} hit"]
        if prompt.ttft_ms is not None:
            facts.append(f"first token {milliseconds(prompt.ttft_ms)}")
            if prompt.waited_ms and prompt.waited_ms >= 0.25 * prompt.ttft_ms:
                facts[-1] += f" ({milliseconds(prompt.waited_ms)} queued)"
        request = self.board.session.requests.get(prompt.id)
        if request and request.place != TYPED and self.line_width > 60:
            facts.append(visible(str(request.place).rpartition("/")[2]))
        if prompt.salt and len(prompt.salt) > 6:
            facts.append(f"tenant {tenant_name(prompt.salt)}")
        yield Text(" · ".join(facts), palette.muted)
        if prompt.leading_miss:
            yield Text.assemble(("! ", palette.miss), miss_sentence(prompt.leading_miss))
        if message := prompt.message or _STATUS.get(prompt.status):
            failed = prompt.status in ("refused", "error", "lost")
            yield Text.assemble((visible(message), palette.miss if failed else palette.computed))
        if len(prompt.token_ids) > _SHOWN_TOKENS:
            yield Text(f"Showing its first {_SHOWN_TOKENS:,} tokens.", palette.muted)
        if prompt.output_ids or prompt.status == "prefill":
            yield Text.assemble(("Reply ", palette.accent), visible(prompt.reply), "▏" if prompt.active else "")

    def _block_facts(self, number: int) -> Iterator[Text]:
        palette, pool = self.palette, self.board.view.pool
        block = pool.blocks[number]

        def fact(label: str, value: str, style: Style | str = "") -> Text:
            lines = Text.assemble((value, style)).wrap(self.app.console, max(self.size.width - 11, 8))
            return Text.assemble((f"{label:<9}", palette.muted), Text("\n" + " " * 9).join(lines))

        if block.holders:
            holders = ", ".join(f"#{holder}" for holder in block.holders)
            yield fact("state", f"refcount {len(block.holders)}, held by {holders}")
        elif block.content:
            idle = "" if block.idle_since is None else f", idle {duration(time.time() - block.idle_since)}"
            yield fact("state", f"cached{idle}")
            free = f", after {len(pool.empty):,} free" if pool.empty else ""
            yield fact("eviction", f"{list(pool.idle).index(number) + 1:,} of {len(pool.idle):,} in line{free}")
        else:
            yield fact("state", "free, and holds nothing")
        content = block.content
        if content is None:
            if block.holders:
                yield fact("key", "none: not full, or cleared")
            return
        yield fact("text", visible(self.board.tokenizer.decode(content.token_ids)), palette.computed)
        start = content.position * len(content.token_ids)
        yield fact(
            "position",
            f"block {content.position}, tokens {start:,} to {start + len(content.token_ids) - 1:,}",
        )
        yield fact("key", content.key.hex())
        yield fact(
            "parent",
            content.parent.hex() if content.position else f"{content.parent.hex()[:8]}…, its tenant's root",
        )
        if block.computed_by is not None and block.hits is not None:
            yield fact("history", f"computed by #{block.computed_by}, {count(block.hits, 'hit')} since")
