"""The engine's identity and state, and the running totals."""

from statistics import median

from rich.text import Text

from engine.cache.groups import groups_text
from engine.cache.kinds import VLLM
from inspector.tui.bars import columns
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.lines import Lines
from inspector.view.series import Series
from inspector.wording import count, duration, milliseconds, visible

_RECENT = 100
_ONE_LINE = 150


class Header(Lines):
    def __init__(self, state: DashboardState) -> None:
        super().__init__(state, "header")

    def lines(self, width: int) -> list[Text]:
        identity, status = self._identity(), self._status()
        identity.truncate(max(width - status.cell_len - 1, 1), overflow="ellipsis", pad=True)
        series, spark = Series.of(self.state.view, _RECENT), 8 if width < 100 else 12 if width < 200 else 24
        rate, blocks, times = self._rate(series, spark), self._blocks(series, spark), self._times(series, spark)
        # By width alone, so that the panels do not jump when a number grows.
        totals = [[rate, blocks, times]] if width >= _ONE_LINE else [[rate, times], [blocks]]
        return [identity + " " + status, *(Text("   ").join(line) for line in totals)]

    def _identity(self) -> Text:
        palette, roomy = self.palette, self.size.width >= 110
        facts = [Text(visible(self.state.session.title.rstrip("/").rpartition("/")[2]), palette.muted)]
        session = self.state.session
        if self.state.sender is None:
            kind = session.stats.kind or "KV events"
            facts = [Text(visible(text), palette.muted) for text in (session.title, kind)][
                : 1 + (roomy or not self.state.source.requests)
            ]
        if info := session.timeline.live.info:
            if self.state.source.requests and not self.state.source.first_token_times:
                facts = [Text("no model: the cache alone" if roomy else "no model", palette.computed)]
            elif info.device:
                facts.append(
                    Text(visible(f"{info.device} {info.dtype}".strip() if roomy else info.device), palette.muted)
                )
            if info.cache != VLLM.name:
                facts.append(Text(visible(info.cache), palette.muted))
            blocks = f"{info.num_blocks:,} blocks" if info.num_blocks else "blocks"
            size = (
                count(info.slots.count, "slot") if info.slots else f"{blocks} of {info.block_size}" + " tokens" * roomy
            )
            facts.append(Text(size, palette.muted))
            if (spec := session.timeline.live.spec).is_hybrid:
                facts.append(Text(groups_text(spec.groups), palette.accent))
        return Text.assemble(("prefix-inspect  ", palette.cached), Text(" · ", palette.muted).join(facts))

    def _status(self) -> Text:
        state, palette, live = self.state, self.palette, self.state.session.timeline.live
        player = state.sender.player if state.sender else None
        played = f", {len(player.requests) - player.played:,} to go" if player and not player.finished else ""
        if state.lesson.locked and not live.failure:
            status = ("lesson", palette.accent)
        elif state.time.past:
            status = ("▶ playing" if state.time.playing else f"‖ paused{played}", palette.computed)
        elif state.fleet.is_recording:
            status = ("■ recording's end", palette.muted)
        elif live.failure:
            status = ("✕ stopped", palette.miss)
        elif live.info is None:
            status = ("◌ loading" if player else "◌ waiting", palette.computed)
        elif not player and any(stream.connected is False and stream.batches for stream in state.fleet.streams):
            status = ("✕ disconnected", palette.miss)
        elif player and player.held and played:
            status = (f"○ log held{played}", palette.computed)
        else:
            status = (
                ("○ idle", palette.muted)
                if player and not played and not live.active
                else (f"● live{played}", palette.hit)
            )
        saving = ("● saving  " if state.fleet.recorder else "", palette.miss)
        load = state.view.load
        preempted = f", {load.preemptions:,} preempted" if load and load.preemptions is not None else ""
        return Text.assemble(
            (f"{load.running:,} running, {load.waiting:,} waiting{preempted}  " if load else "", palette.muted),
            saving,
            status,
            (f"  step {state.view.step:,}" if self.size.width >= 96 and not state.lesson.locked else "", palette.muted),
        )

    def _rate(self, series: Series, spark: int) -> Text:
        view, palette = self.state.view, self.palette
        server = "unknown" if view.server_hit_rate is None else f"{view.server_hit_rate:.0%}"
        if not self.state.source.requests:
            whose = (
                " (the server's, since it began)"
                if view.counted
                else " (pass --server for its own)" * (not self.state.fleet.is_recording)
            )
            return Text.assemble(("hit rate ", palette.muted), (server, "bold"), (whose, palette.muted))
        rate = f"{view.cached_tokens / view.prompt_tokens:.0%}" if view.prompt_tokens else "-"
        estimate = " estimate " if self.state.sender and self.state.sender.estimated else ""
        if view.restored_at >= 0 and not self.state.sender:
            estimate = " since we joined "
        if self.state.source.predicts:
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
        pool, palette = self.state.view.pool, self.palette
        if not self.state.source.blocks:
            return self._slots()
        counts: dict[str, int | None] = {"in use": pool.in_use, "cached": pool.num_idle, "free": pool.num_free}
        if self.state.view.info is None:
            counts = dict.fromkeys(counts)
        elif not self.state.source.refcounts:
            # Running requests may hold any of them, and partial blocks that the stream never mentions.
            counts |= {"in use": None, "free": None}
        parts = [
            Text.assemble((f"{name} ", palette.muted), ("?" if number is None else f"{number:,}", "bold"))
            for name, number in {**counts, "evicted": pool.evictions}.items()
        ]
        plot = (" " + columns(series.occupancy[-spark:])[0].ljust(spark), palette.cached)
        return Text.assemble(Text.assemble((" · ", palette.faint)).join(parts), plot)

    def _slots(self) -> Text:
        now, palette = self.state.view.slots, self.palette
        running, empty = sum(bool(held and held.running) for held in now.slots), now.slots.count(None)
        counts = {"running": running, "idle": len(now.slots) - running - empty, "empty": empty, "in RAM": now.num_saved}
        parts = (Text.assemble((f"{name} ", palette.muted), (f"{n:,}", "bold")) for name, n in counts.items())
        return Text.assemble((" · ", palette.faint)).join(parts)

    def _times(self, series: Series, spark: int) -> Text:
        palette = self.palette
        if not self.state.source.requests:
            view = self.state.view
            churn = view.churn(self.state.now)
            life = "" if view.lifetime is None else f", life {duration(view.lifetime)}"
            return Text.assemble((f"churn {churn:,.{0 if churn >= 10 else 1}f}/s{life}", palette.muted))
        if not self.state.source.first_token_times:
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
