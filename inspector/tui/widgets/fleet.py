"""The fleet view: every cache that we watch, and the prefixes that several replicas hold."""

from collections.abc import Iterator
from typing import ClassVar

from rich.cells import set_cell_size
from rich.text import Text
from textual.binding import Binding, BindingType

from inspector.analysis.finding import replay_text
from inspector.runtime.wording import count, duration, visible
from inspector.tui.facts.layout import Fact
from inspector.tui.palette import Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.tui.widgets.panel import ListPanel

_BAR = 10
_FIGURES_WIDTH = 58


class FleetTable(ListPanel):
    PINNED = 1
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "screen.show('cache')")]

    def measure(self) -> int:
        caches = self.state.monitor.caches
        self.fit(min(len(caches), max(self.screen.size.height // 3, 3)))
        title = "Fleet (at the end)" if self.state.monitor.is_recording else "Fleet (live)"
        self.label(title, count(len(caches), "cache"))
        return len(caches)

    def cursor(self) -> int | None:
        return self.state.monitor.caches.index(self.state.watched)

    def choose(self, row: int) -> None:
        self.state.switch_to(self.state.monitor.caches[row])

    def row(self, index: int) -> Text:
        palette, caches = self.palette, self.state.monitor.caches
        width = max(min(self.line_width - _FIGURES_WIDTH - 5, max(len(watched.title) for watched in caches)), 5)
        if index < 0:
            titles = f"{'':4}{'cache':<{width}} {'occupancy':<{_BAR + 5}}  blocks  evicted  hits  life"
            return Text(titles, palette.muted)
        watched = caches[index]
        view, stats, selected = watched.timeline.live, watched.stats, watched is self.state.watched
        resident = len(view.pool.blocks) - view.pool.num_free
        share = min(resident / view.info.num_blocks, 1) if view.info and view.info.num_blocks else None
        bar = "unknown" if share is None else f"{'█' * round(share * _BAR):·<{_BAR}}{share:>5.0%}"
        counted = view.cached_tokens / view.prompt_tokens if view.prompt_tokens and view.source.requests else None
        rate = counted if view.server_hit_rate is None else view.server_hit_rate
        name = visible(watched.title)
        # Endpoints differ at their ends.
        name = name if len(name) <= width else "…" + name[1 - width :]
        status = "partial" if view.incomplete else "no blocks" if view.info is None else visible(stats.kind)
        return self.marked_row(
            (f"{index + 1:>2} ", palette.muted),
            set_cell_size(name, width),
            (f" {bar:<{_BAR + 5}}", palette.faint if share is None else palette.cached),
            f"{resident:>8,}{view.pool.evictions:>9,}{'?' if rate is None else f'{rate:.0%}':>6}",
            f"{'-' if view.lifetime is None else duration(view.lifetime):>6}  ",
            (status, palette.computed if view.incomplete or view.info is None else palette.muted),
            selected=selected,
        )


def fleet_facts(state: DashboardState, palette: Palette) -> Iterator[Fact]:
    found, replicas = state.tasks.duplicates.result, state.monitor.replicas
    if state.tasks.routing:
        finding, ranking = state.tasks.routing
        share = finding.lost_tokens / ranking.sums.prompt_tokens
        lost = f"{finding.lost_tokens:,} tokens ({share:.0%}) in {count(len(finding.losses), 'stored chain')}."
        yield Fact(Text(f"{finding.cause.title}: {lost}"), Text("Routing: ", palette.miss))
        yield Fact(Text(finding.cause.advice), Text("Fix: ", "bold"))
        if gain := replay_text(finding):
            yield Fact(Text.assemble("All replicas, replayed with this fix: ", (gain, palette.hit)))
    if (
        (counted := state.timeline.live.counted)
        and counted.queried_tokens
        and counted.by_tier["GPU"] < counted.hit_tokens
    ):
        parts = (f"{hits / counted.queried_tokens:.1%} from {tier}" for tier, hits in counted.by_tier.items() if hits)
        yield Fact(Text(f"Clients get {counted.hit_rate:.1%}: {', '.join(parts)}."))
    if len(replicas) < 2:
        words = "There is one replica. Attach several endpoints to see which prefixes they duplicate."
        yield Fact(Text(words, palette.muted))
    elif not found.runs:
        words = "Comparing…" if state.tasks.duplicates.busy else "No prefix is on more than one replica."
        yield Fact(Text(words, palette.muted))
    else:
        share = found.extra_copies / (found.extra_copies + found.distinct_blocks)
        yield Fact(Text(f"{count(found.extra_copies, 'block')} ({share:.0%} of all) repeat what another replica has."))
    for run in found.runs:
        holders = " ".join(str(state.monitor.caches.index(replicas[number]) + 1) for number in run.caches)
        label = f"{count(run.blocks, 'block'):>10} on {'all' if len(run.caches) == len(replicas) else holders:<7} "
        text = visible(state.watched.text(run.first.token_ids[:32]))
        yield Fact(Text(f"…{text}" if run.first.position else text), Text(label, palette.cached))
