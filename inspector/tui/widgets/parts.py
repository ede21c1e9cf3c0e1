"""The parts of the selected call's prompt: which were read, written or paid in full, and where its breakpoints are."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from inspector.predict.hosted.blocks import BlockKind, ContentBlock, PromptPart, blocks_as_sent
from inspector.runtime.wording import count, visible
from inspector.tui.legend import fitted
from inspector.tui.widgets.panel import Panel
from inspector.view.calls import Call
from inspector.view.prompts import PromptView

_QUOTED_CHARS = 200


class _Part(NamedTuple):
    state: str
    tokens: int
    name: str
    text: str = ""
    is_breakpoint: bool = False


class Parts(Panel):
    parts: Sequence[_Part] = ()
    _made_for: Hashable = None

    def measure(self) -> int:
        prompt, call = self.state.prompt, self.state.call
        has_text = bool(prompt and prompt.call and prompt.token_ids and not self.state.source.only_reports)
        legend = ("◆ breakpoint", "sizes ≈", "z: every block") if has_text else ("by its counts: no text",)
        self.label(f"Parts of #{prompt.id}" if prompt else "Parts", fitted(self.line_width, *legend) if call else "")
        if not (prompt and call):
            return 0
        if not has_text:
            self.parts, self._made_for = [part for part in _by_counts(call) if part.tokens], None
        elif self._made_for != (subject := (self.state.watched, prompt.id, self.page, self.is_full_screen)):
            self.parts, self._made_for, self.top = self._by_blocks(prompt), subject, 0
        return len(self.parts)

    def _by_blocks(self, prompt: PromptView) -> list[_Part]:
        """Like blocks are one row. The latest of them get their own, where there is room."""
        assert prompt.tokenized and prompt.call
        served, blocks = prompt.call, blocks_as_sent(prompt.tokenized.request)
        sizes, marked = _sizes(prompt), dict(served.breakpoints)

        def kind(at: int) -> Hashable:
            return blocks[at].section, served.state_of(at), sum(mark < at for mark in marked)

        runs = [list(run) for _, run in groupby(range(min(len(blocks), len(sizes))), kind)]
        room = len(blocks) if self.is_full_screen else self.page - len(runs)
        rows: list[list[int]] = []
        for run in reversed(runs):
            while room > 0 and len(run) > 1:
                rows.append([run.pop()])
                room -= 1
            rows.append(run)
        return [
            _Part(
                served.state_of(run[0]),
                round(sum(sizes[at] for at in run)),
                _name([blocks[at] for at in run]),
                _quoted(blocks[run[0]]) if len(run) == 1 else "",
                run[-1] in marked,
            )
            for run in reversed(rows)
        ]

    def row(self, index: int) -> Text:
        palette, part = self.palette, self.parts[index]
        glyph, style = {
            "read": ("█", palette.hit),
            "written": ("▒", palette.computed),
            "plain": ("░", palette.muted),
            "lost": ("✕", palette.miss),
        }[part.state]
        return Text.assemble(
            (f" {glyph}{part.tokens:>8,} ", style),
            ("◆ " if part.is_breakpoint else "  ", palette.accent),
            f"{visible(part.name):<15}",
            (f" {visible(part.text)}" if self.line_width > 44 else "", palette.muted),
        )

    def placeholder(self) -> str:
        prompt = self.state.prompt
        return "They show once it is answered." if prompt and prompt.active else ""


def _sizes(prompt: PromptView) -> list[float]:
    """Each block's share of the provider's tokens, so that the blocks that were read add up to the read."""
    assert prompt.tokenized and prompt.call
    ours, end, read = list(map(len, prompt.tokenized.parts)), prompt.call.last_read + 1, prompt.cached_tokens or 0
    # Only a cache that takes breakpoints always ends its read at a block's end.
    stretches = [(ours[:end], read), (ours[end:], prompt.num_tokens - read)]
    if not (end and prompt.call.breakpoints):
        stretches = [(ours, prompt.num_tokens)]
    return [size * scale for sizes, theirs in stretches for scale in [theirs / max(sum(sizes), 1)] for size in sizes]


def _quoted(block: ContentBlock) -> str:
    """Without the id that joins a call to its result."""
    start = block.text[:_QUOTED_CHARS]
    return start.partition(" ")[2] if block.kind in (BlockKind.CALL, BlockKind.RESULT) else start


def _name(blocks: Sequence[ContentBlock]) -> str:
    first, last = blocks[0], blocks[-1]
    if len(blocks) == 1 or first.section is PromptPart.SYSTEM:
        return first.where
    if first.message is None or last.message is None:
        return count(len(blocks), "tool")
    return count(last.message - first.message + 1, "message")


def _by_counts(call: Call) -> Iterator[_Part]:
    counts, lost = call.counts, call.broke.tokens if call.broke else 0
    again = min(lost, counts.written)
    yield _Part("read", counts.read, "held, and read")
    yield _Part("lost", again, "written again")
    yield _Part("lost", lost - again, "paid for again")
    yield _Part("written", counts.written - again, "new, written")
    yield _Part("plain", counts.prompt - counts.read - counts.written - (lost - again), "new, plain price")
