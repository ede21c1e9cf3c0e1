"""The engine's identity and state, and the running totals."""

from statistics import median

from rich.text import Text

from inspector.sources.backends import NO_MODEL
from inspector.sources.proxy.predictor import PREDICTED
from inspector.tui.bars import columns
from inspector.tui.state import DashboardState
from inspector.tui.widgets.lines import Lines
from inspector.view.series import Series
from inspector.wording import duration, milliseconds, visible

_RECENT = 100
_ONE_LINE = 150


class Header(Lines):
    def __init__(self, board: DashboardState) -> None:
        super().__init__(board, "header")

    def lines(self, width: int) -> list[Text]:
        identity, state = self._identity(), self._state()
        identity.truncate(max(width - state.cell_len - 1, 1), overflow="ellipsis", pad=True)
        series, spark = Series.of(self.board.view, _RECENT), 8 if width < 100 else 12 if width < 200 else 24
        rate, blocks, times = self._rate(series, spark), self._blocks(series, spark), self._times(series, spark)
        # By width alone, so that the panels do not jump when a number grows.
        totals = [[rate, blocks, times]] if width >= _ONE_LINE else [[rate, times], [blocks]]
        return [identity + " " + state, *(Text("   ").join(line) for line in totals)]

    def _identity(self) -> Text:
        palette, roomy = self.palette, self.size.width >= 110
        facts = [Text(visible(self.board.session.title.rstrip("/").rpartition("/")[2]), palette.muted)]
        session = self.board.session
        if self.board.sender is None:
            kind = session.stats.kind or "KV events"
            facts = [Text(visible(text), palette.muted) for text in (session.title, kind)][
                : 1 + (roomy or self.board.inferred)
            ]
        if info := session.timeline.live.info:
            if info.device == NO_MODEL:
                facts = [Text("no model: the cache alone" if roomy else "no model", palette.computed)]
            elif info.device:
                facts.append(
                    Text(visible(f"{info.device} {info.dtype}".strip() if roomy else info.device), palette.muted)
                )
            blocks = f"{info.num_blocks:,} blocks" if info.num_blocks else "blocks"
            facts.append(Text(f"{blocks} of {info.block_size}" + " tokens" * roomy, palette.muted))
        return Text.assemble(("prefix-inspect  ", palette.cached), Text(" · ", palette.muted).join(facts))

    def _state(self) -> Text:
        board, palette, live = self.board, self.palette, self.board.session.timeline.live
        player = board.sender.player if board.sender else None
        played = f" {player.played:,}/{len(player.requests):,}" if player and not player.finished else ""
        if board.locked and not live.failure:
            state = ("lesson", palette.accent)
        elif board.past:
            state = ("▶ playing" if board.playing else f"‖ paused{played}", palette.computed)
        elif board.fleet.is_recording:
            state = ("■ recording's end", palette.muted)
        elif live.failure:
            state = ("✕ stopped", palette.miss)
        elif live.info is None:
            state = ("◌ loading" if player else "◌ waiting", palette.computed)
        elif not player and any((feed.trouble() or "").startswith("Disconnected") for feed in board.fleet.feeds):
            state = ("✕ disconnected", palette.miss)
        elif player and player.held and played:
            state = (f"○ log held{played}", palette.computed)
        else:
            state = (
                ("○ idle", palette.muted)
                if player and not played and not live.active
                else (f"● live{played}", palette.hit)
            )
        saving = ("● saving  " if board.fleet.recorder else "", palette.miss)
        return Text.assemble(
            saving,
            state,
            (f"  step {board.view.step:,}" if self.size.width >= 96 and not board.locked else "", palette.muted),
        )

    def _rate(self, series: Series, spark: int) -> Text:
        view, palette = self.board.view, self.palette
        server = "unknown" if view.server_hit_rate is None else f"{view.server_hit_rate:.0%}"
        if self.board.inferred:
            whose = (
                " (the server's, since it began)"
                if view.counted
                else " (pass --server for its own)" * (not self.board.fleet.is_recording)
            )
            return Text.assemble(("hit rate ", palette.muted), (server, "bold"), (whose, palette.muted))
        rate = f"{view.cached_tokens / view.prompt_tokens:.0%}" if view.prompt_tokens else "-"
        estimate = " estimate " if self.board.sender and self.board.sender.estimated else ""
        if view.restored_at >= 0 and not self.board.sender:
            estimate = " since we joined "
        if view.info and view.info.device == PREDICTED:
            reported = view.reported
            some = f" for {reported.prompts:,} of {view.num_prompts:,}" * (0 < reported.prompts < view.num_prompts)
            if reported.our_tokens:
                # Of the same prompts, or the two would differ where the prediction is right.
                rate = f"{reported.our_cached_tokens / reported.our_tokens:.0%}"
            else:
                server = "none"
            return Text.assemble(
                ("hit rate ", palette.muted),
                (rate, "bold"),
                (" predicted, ", palette.muted),
                (server, "bold"),
                (" reported" + some, palette.muted),
            )
        spark = max(spark - len(estimate) // 2, 1)
        return Text.assemble(
            ("hit rate ", palette.muted),
            (rate if estimate else f"{rate:<4}", "bold"),
            (estimate, palette.computed),
            (columns(series.rates[-spark:])[0].ljust(spark), palette.hit),
        )

    def _blocks(self, series: Series, spark: int) -> Text:
        pool, palette = self.board.view.pool, self.palette
        counts: dict[str, int | None] = {"in use": pool.in_use, "cached": pool.num_idle, "free": pool.num_free}
        if (info := self.board.view.info) is None:
            counts = dict.fromkeys(counts)
        elif info.inferred:
            # Running requests may hold any of them, and partial blocks that the stream never mentions.
            counts |= {"in use": None, "free": None}
        parts = [
            Text.assemble((f"{name} ", palette.muted), ("?" if number is None else f"{number:,}", "bold"))
            for name, number in {**counts, "evicted": pool.evictions}.items()
        ]
        plot = (" " + columns(series.occupancy[-spark:])[0].ljust(spark), palette.cached)
        return Text.assemble(Text.assemble((" · ", palette.faint)).join(parts), plot)

    def _times(self, series: Series, spark: int) -> Text:
        palette, info = self.palette, self.board.view.info
        if self.board.inferred:
            view = self.board.view
            churn = view.pool.evictions / max(view.time - (view.began or view.time), 1)
            life = "" if view.lifetime is None else f", life {duration(view.lifetime)}"
            return Text.assemble((f"churn {churn:,.{0 if churn >= 10 else 1}f}/s{life}", palette.muted))
        if info and info.device == NO_MODEL:
            return Text.assemble(("first token: not measured", palette.muted))
        hit, miss = (milliseconds(median(ms)) if (ms := series.times(hit=kind)) else "-" for kind in (True, False))
        times = [ms for ms, _ in series.first_tokens[-spark:]]
        return Text.assemble(
            ("first token: hit ", palette.muted),
            (hit, palette.hit),
            (", miss ", palette.muted),
            (miss, palette.computed),
            (" " + columns([ms / (max(times) or 1) for ms in times])[0], palette.computed),
        )
