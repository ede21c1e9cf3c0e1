"""The engine's identity and state, and the running totals."""

from statistics import median

from rich.text import Text
from textual.widgets import Static

from inspector.tui.palette import Palette, palette_of
from inspector.tui.state import Board
from inspector.wording import milliseconds, visible

_SPARKS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 12


class Header(Static):
    def __init__(self, board: Board) -> None:
        super().__init__(id="header")
        self.board = board

    def on_resize(self) -> None:
        self.sync()

    def sync(self) -> None:
        palette, width = palette_of(self.app.current_theme), max(self.size.width, 20)
        identity, state = self._identity(palette), self._state(palette)
        identity.truncate(max(width - state.cell_len - 1, 1), overflow="ellipsis", pad=True)
        rate, blocks, times = self._rate(palette), self._blocks(palette), self._times(palette)
        # By width alone, so that the panels do not jump when a number grows.
        totals = [[rate, blocks, times]] if width >= 124 else [[rate, times], [blocks]]
        lines = [identity + " " + state, *(Text("   ").join(line) for line in totals)]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        self.update(Text("\n").join(lines), layout=len(lines) != self.size.height)

    def _identity(self, palette: Palette) -> Text:
        facts = [visible(self.board.session.config.model.rstrip("/").rpartition("/")[2])]
        if info := self.board.view.info:
            roomy = self.size.width >= 110
            facts.append(f"{info.device} {info.dtype}" if roomy else info.device)
            facts.append(f"{info.num_blocks:,} blocks of {info.block_size}" + (" tokens" if roomy else ""))
        return Text.assemble(("prefix-inspect  ", palette.cached), (" · ".join(facts), palette.muted))

    def _state(self, palette: Palette) -> Text:
        view, player = self.board.view, self.board.session.player
        if view.failure:
            return Text.assemble(("✕ stopped", palette.miss))
        if view.info is None:
            return Text.assemble(("◌ loading", palette.computed))
        if player.finished:
            state = ("● live", palette.hit) if view.active else ("○ idle", palette.muted)
        else:
            played = f"{player.played:,}/{len(player.requests):,}"
            state = (f"‖ paused {played}", palette.computed) if player.paused else (f"● live {played}", palette.hit)
        return Text.assemble(state, (f"  step {view.step:,}" if self.size.width >= 96 else "", palette.muted))

    def _rate(self, palette: Palette) -> Text:
        view = self.board.view
        rate = f"{view.cached_tokens / view.prompt_tokens:.0%}" if view.prompt_tokens else "-"
        estimate = " estimate " if self.board.session.estimated else ""
        width = _SPARK_WIDTH - len(estimate) // 2
        sparks = "".join(_SPARKS[int(r * len(_SPARKS))] for r in list(view.recent_rates)[-width:])
        return Text.assemble(
            ("hit rate ", palette.muted),
            (rate if estimate else f"{rate:<4}", "bold"),
            (estimate, palette.computed),
            (sparks.ljust(width), palette.hit),
        )

    def _blocks(self, palette: Palette) -> Text:
        pool = self.board.view.pool
        counts = {
            "in use": pool.in_use,
            "cached": len(pool.idle),
            "free": len(pool.empty),
            "evicted": pool.evictions,
        }
        parts = [Text.assemble((f"{name} ", palette.muted), (f"{number:,}", "bold")) for name, number in counts.items()]
        return Text.assemble((" · ", palette.faint)).join(parts)

    def _times(self, palette: Palette) -> Text:
        view = self.board.view
        hit, miss = (milliseconds(median(times)) if times else "-" for times in (view.hit_times, view.miss_times))
        return Text.assemble(
            ("first token: hit ", palette.muted),
            (hit, palette.hit),
            (", miss ", palette.muted),
            (miss, palette.computed),
        )
