"""The selected call to a hosted cache: what it read and wrote, block by block. It takes the place of the block map."""

from rich.text import Text

from inspector.predict.hosted.blocks import blocks_as_sent
from inspector.runtime.wording import visible
from inspector.tui.widgets.panel import Panel

_QUOTED_CHARS = 200


class CallPanel(Panel):
    def measure(self) -> int:
        prompt, palette, self.lines = self.state.prompt, self.palette, []
        self.label(f"Blocks of #{prompt.id}" if prompt else "Blocks", "█ read ▒ written ░ plain ◆ breakpoint")
        if not (prompt and (call := prompt.call) and prompt.tokenized and prompt.tokenized.num_tokens):
            return 0
        if self.state.watched.setup.facts.why_unpredicted:
            return 0
        blocks, parts = blocks_as_sent(prompt.tokenized.request), prompt.tokenized.parts
        scale = call.prompt_tokens / prompt.tokenized.num_tokens
        glyphs = {"read": ("█", palette.hit), "written": ("▒", palette.computed), "plain": ("░", palette.faint)}
        breakpoints = dict(call.breakpoints)
        self.lines = [
            Text.assemble(
                " ",
                glyphs[call.state_of(at)],
                ("◆" if at in breakpoints else " ", palette.accent),
                f"{round(len(ids) * scale):>7,} {visible(block.where)[:14]:<15}",
                (visible(block.text[:_QUOTED_CHARS]), palette.muted),
            )
            for at, (block, ids) in enumerate(zip(blocks, parts, strict=False))
        ]
        return len(self.lines)

    def placeholder(self) -> str:
        if why := self.state.watched.setup.facts.why_unpredicted:
            return f"{why}, so nothing is predicted. The counts are the server's."
        if self.state.prompt and not self.state.prompt.active:
            return "This call was not replayed."
        return "A call's blocks show here once it and all calls before it are answered."
