"""The engine's identity and state, and the running totals."""

from collections.abc import Mapping
from itertools import islice
from statistics import median

from rich.text import Text

from engine.cache.groups import groups_text
from engine.cache.kinds import VLLM
from inspector.analysis.sums import Sums
from inspector.runtime.wording import count, dollars, duration, milliseconds, short_number, visible
from inspector.tui.bars import columns
from inspector.tui.palette import BOLD
from inspector.tui.widgets.lines import Lines
from inspector.view.cache import RECENT_SECONDS
from inspector.view.run_history import Series

_RECENT = 100
_LEAST_RECENT = 5
_PLOTTED = 16


class StatusHeader(Lines):
    def lines(self, width: int) -> list[Text]:
        identity, status = self._identity(), self._status()
        identity.truncate(max(width - status.cell_len - 1, 1), overflow="ellipsis", pad=True)
        if self.state.source.calls:
            return [identity + " " + status, self._bill(), self._tokens(width)]
        series = Series.of(self.state.prompts_in_scope, _RECENT)
        rate = self._rate().append_text(self._recent_rate())
        first = [rate, self._top_finding(width - rate.cell_len - 3)]
        second = [self._blocks(), self._times(series)]
        plot, gap = self._plot(series), Text("   ")
        if self.state.source.blocks and (width >= 96 or not second[1]):
            second[0] = Text.assemble(("blocks: ", self.palette.muted), second[0])
        if gap.join([*first, plot]).cell_len <= width:
            first.append(plot)
        return [identity + " " + status, *(gap.join(filter(None, line)) for line in (first, second))]

    def _bill(self) -> Text:
        tally, palette, text = self.state.tally, self.palette, Text()
        if tally.priced:
            text.append("input bill ", palette.muted).append(dollars(tally.cost), BOLD)
            if tally.priced < tally.calls:
                text.append(f" for {tally.priced:,} of {tally.calls:,}", palette.muted)
            text.append("   with no breaks ", palette.muted)
            # The three figures should add up as they are shown.
            places = 2 if tally.lost_cost >= 0.1 else 8
            unbroken = round(tally.cost, places) - round(tally.lost_cost, places)
            text.append(f"{dollars(unbroken)}   ", palette.hit + BOLD)
        elif tally.calls:
            text.append("no known price: pass --prices   ", palette.muted)
        if not tally.breaks:
            return text.append("no break so far", palette.muted)
        lost = (
            f"cost {dollars(tally.lost_cost)}" if tally.lost_cost else f"lost {short_number(tally.lost_tokens)} tokens"
        )
        return text.append(f"✕ {count(tally.breaks, 'break')} {lost}", palette.miss)

    def _tokens(self, width: int) -> Text:
        state, tally, palette = self.state, self.state.tally, self.palette
        rate = f"{tally.read / tally.prompt_tokens:.0%}" if tally.prompt_tokens else "-"
        plain = Text(f", {short_number(tally.prompt_tokens - tally.read - tally.written)} plain", palette.muted)
        text = Text.assemble(
            ("hit rate ", palette.muted),
            (rate, BOLD),
            (f" in {state.scope.title}" if state.scope else "", palette.accent),
            self._recent_rate(),
            (f"   {count(tally.calls, 'call')}: ", palette.muted),
            (f"{short_number(tally.read)} read", palette.hit),
            (", ", palette.muted),
            (f"{short_number(tally.written)} written", palette.computed),
        )
        return text + plain if text.cell_len + plain.cell_len <= width else text

    def _recent_rate(self) -> Text:
        """By the same counts as the total: the server's, or else ours."""
        state, view = self.state, self.state.view
        if not state.source.requests:
            counted = view.recently_counted(state.now)
            window, rate = f"{RECENT_SECONDS // 60} min", counted.hit_rate if counted else None
        else:
            # At most half of the prompts, or it would only repeat the total.
            latest = islice(reversed(view.prompts.values()), min(_RECENT, view.num_prompts // 2))
            sums = Sums()
            for report in (prompt.report for prompt in latest if prompt.report and not state.scope):
                sums.add_report(report)
            is_reported = sums.reported and (state.source.predicts or state.source.calls)
            window, rate = str(sums.requests), sums.reported_rate if is_reported else sums.hit_rate
            if sums.requests < _LEAST_RECENT:
                return Text()
        return (
            Text() if rate is None else Text.assemble((f", last {window}: ", self.palette.muted), (f"{rate:.0%}", BOLD))
        )

    def _top_finding(self, room: int) -> Text:
        state, palette = self.state, self.palette
        ranking = state.scope.ranking(state.watched.latest) if state.scope else state.watched.latest
        found = [(finding, ranking) for finding in ranking.findings[:1]]
        if state.tasks.routing and not state.scope:
            found.append(state.tasks.routing)
        if state.time.past or not found:
            return Text()
        shares = ((one.lost_tokens / among.sums.prompt_tokens, one.cause.name) for one, among in found)
        (share, name), whose = max(shares), "its" if state.scope else "all"
        forms = (
            ("top finding ", f", {share:.0%} of {whose} tokens"),
            ("top finding ", f", {share:.0%}"),
            ("top: ", ""),
        )
        texts = (
            Text.assemble((lead, palette.muted), (name, palette.miss), (end, palette.muted)) for lead, end in forms
        )
        return next((text for text in texts if text.cell_len <= room), Text())

    def _plot(self, series: Series) -> Text:
        rates, palette = series.rates[-_PLOTTED:], self.palette
        if not (len(rates) > 1 and self.state.source.requests):
            return Text()
        caption = f"hit rate of the last {count(len(rates), 'prompt')}, 0–100%: "
        return Text.assemble((caption, palette.muted), (columns(rates)[0], palette.hit))

    def _identity(self) -> Text:
        palette, roomy = self.palette, self.width >= 110
        watched = self.state.watched
        if self.state.sender:
            names = [watched.title.rstrip("/").rpartition("/")[2]]
        elif roomy or not self.state.source.requests:
            names = [watched.title, watched.stats.kind or "KV events"]
        else:
            names = [watched.title]
        facts = [Text(visible(name), palette.muted) for name in names]
        info = watched.timeline.live.info
        if self.state.source.calls:
            cache = f"{info.cache if info else 'hosted'} cache"
            cache = "usage alone, with no prompts" if self.state.source.only_reports else cache
            facts = [*([] if self.state.sender else facts), Text(visible(cache), palette.muted)]
        elif info:
            if self.state.source.requests and not self.state.source.first_token_times:
                facts = [Text("no model: the cache alone" if roomy else "no model", palette.computed)]
            elif info.device:
                device = f"{info.device} {info.dtype}".strip() if roomy else info.device
                facts.append(Text(visible(device), palette.muted))
            if info.cache not in (VLLM.name, ""):
                facts.append(Text(visible(info.cache), palette.muted))
            blocks = f"{info.num_blocks:,} blocks" if info.num_blocks else "blocks"
            size = count(info.slots.count, "slot") if info.slots else f"{blocks} of {count(info.block_size, 'token')}"
            facts.append(Text(size, palette.muted))
            if (spec := watched.timeline.live.spec).is_hybrid:
                facts.append(Text(groups_text(spec.groups), palette.accent))
        return Text.assemble(("prefix-inspect  ", palette.cached), Text(" · ", palette.muted).join(facts))

    def _status(self) -> Text:
        state, palette, live = self.state, self.palette, self.state.timeline.live
        player = state.sender.player if state.sender else None
        played = (
            f", {len(player.requests) - player.played:,} to {'play' if state.source.calls else 'send'}"
            if player and not player.finished
            else ""
        )
        if state.lesson_lock and not live.failure:
            status = ("lesson", palette.accent)
        elif state.time.past:
            status = ("▶ playing" if state.time.playing else f"‖ paused{played}", palette.computed)
        elif state.monitor.is_loading:
            status = ("◌ loading", palette.computed)
        elif state.monitor.is_recording:
            status = ("■ recording's end", palette.muted)
        elif live.failure:
            status = ("✕ stopped", palette.miss)
        elif live.info is None:
            status = ("◌ loading" if player else "◌ waiting", palette.computed)
        elif not player and any(stream.connected is False and stream.batches for stream in state.monitor.streams):
            status = ("✕ disconnected", palette.miss)
        elif player and player.held and played:
            status = (f"○ log held{played}", palette.computed)
        elif player and not played and not live.active:
            status = ("○ idle", palette.muted)
        else:
            status = (f"● live{played}", palette.hit)
        saving = ("● saving  " if state.monitor.recorder else "", palette.miss)
        load = state.view.load
        preempted = f", {load.preemptions:,} preempted" if load and load.preemptions is not None else ""
        queue = f"{load.running:,} running, {load.waiting:,} waiting{preempted}  " if load else ""
        return Text.assemble((queue, palette.muted), saving, status)

    def _rate(self) -> Text:
        """The hit rate, and a note on whose figure it is."""
        state, view, palette = self.state, self.state.view, self.palette
        server = "unknown" if view.server_hit_rate is None else f"{view.server_hit_rate:.0%}"
        rate = f"{view.cached_tokens / view.prompt_tokens:.0%}" if view.prompt_tokens else "-"
        note = Text()
        if not state.source.requests:
            rate = server
            if view.counted and not view.counted.queried_tokens:
                note.append(" (the server has no count for it)", palette.muted)
            elif view.counted:
                note.append(" (the server's, since it began)", palette.muted)
            elif not state.monitor.is_recording:
                note.append(" (pass --server for its own)", palette.muted)
        elif state.scope:
            admitted = [prompt for prompt in state.scope.prompts.values() if prompt.cached_tokens is not None]
            cached = sum(prompt.cached_tokens or 0 for prompt in admitted)
            rate = f"{cached / max(sum(prompt.num_tokens for prompt in admitted), 1):.0%}"
            note.append(f" in {state.scope.title}", palette.accent)
        elif state.source.predicts:
            reported = view.reported
            if reported.requests:
                # Both rates must cover the same prompts, or they would differ where the prediction is right.
                rate, predicted = server, f"{reported.predicted_rate:.0%}"
                note.append(" reported, ", palette.muted).append(predicted, "bold").append(" predicted", palette.muted)
            else:
                note.append(" predicted, none reported", palette.muted)
            if 0 < reported.requests < view.num_prompts:
                note.append(f" for {reported.requests:,} of {view.num_prompts:,}", palette.muted)
        elif state.sender and state.sender.estimated:
            note.append(" (an estimate)", palette.computed)
        elif not state.sender and view.restored_at >= 0:
            note.append(" since we joined", palette.computed)
        return Text.assemble(("hit rate ", palette.muted), (rate, "bold"), note)

    def _blocks(self) -> Text:
        pool = self.state.view.pool
        if self.state.source.contents == "slots":
            return self._slots()
        counts: dict[str, int | None] = {"in use": pool.in_use, "cached": pool.num_idle, "free": pool.num_free}
        if self.state.view.info is None:
            counts = dict.fromkeys(counts)
        elif not self.state.source.refcounts:
            # Running requests may hold any of them, and partial blocks that the stream never mentions.
            counts |= {"in use": None, "free": None}
        counts["evicted so far" if self.width >= 96 else "evictions"] = pool.evictions
        return self._counts(counts)

    def _slots(self) -> Text:
        now, palette = self.state.view.slots, self.palette
        running, empty = sum(bool(held and held.running) for held in now.slots), now.slots.count(None)
        counts = {"running": running, "idle": len(now.slots) - running - empty, "empty": empty, "in RAM": now.num_saved}
        return Text.assemble(("slots: ", palette.muted), self._counts(counts))

    def _counts(self, counts: Mapping[str, int | None]) -> Text:
        muted = self.palette.muted
        figures = {name: "?" if number is None else f"{number:,}" for name, number in counts.items()}
        parts = (Text.assemble((figure, "bold"), (f" {name}", muted)) for name, figure in figures.items())
        return Text.assemble((", ", muted)).join(parts)

    def _times(self, series: Series) -> Text:
        palette = self.palette
        if not self.state.source.requests:
            view = self.state.view
            churn = view.churn(self.state.now)
            life = "" if view.lifetime is None else f", each after {duration(view.lifetime)}"
            return Text.assemble((f"{churn:,.{0 if churn >= 10 else 1}f} evictions/s{life}", palette.muted))
        if not self.state.source.first_token_times:
            return Text()
        times = ([ms for ms, was_hit in series.first_tokens if was_hit == wanted] for wanted in (True, False))
        hit, miss = (milliseconds(median(values)) if values else "-" for values in times)
        caption = ("median TTFT: hit " if self.width >= 96 else "TTFT: hit ", palette.muted)
        return Text.assemble(caption, (hit, palette.hit), (", miss ", palette.muted), (miss, palette.computed))
