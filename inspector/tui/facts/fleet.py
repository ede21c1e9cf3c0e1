"""The prefixes that several replicas hold."""

from collections.abc import Iterator

from rich.text import Text

from inspector.runtime.wording import count, visible
from inspector.tui.facts.layout import Fact
from inspector.tui.palette import Palette
from inspector.tui.state.dashboard import DashboardState


def fleet_facts(state: DashboardState, palette: Palette) -> Iterator[Fact]:
    found, replicas = state.tasks.duplicates.result, state.monitor.replicas
    if len(replicas) < 2:
        yield Fact(
            Text("There is one replica. Attach several endpoints to see which prefixes they duplicate.", palette.muted)
        )
    elif not found.runs:
        yield Fact(
            Text(
                "Comparing…" if state.tasks.duplicates.busy else "No prefix is on more than one replica.", palette.muted
            )
        )
    else:
        share = found.extra_copies / (found.extra_copies + found.distinct_blocks)
        yield Fact(Text(f"{count(found.extra_copies, 'block')} ({share:.0%} of all) repeat what another replica has."))
    for run in found.runs:
        holders = " ".join(str(state.monitor.caches.index(replicas[number]) + 1) for number in run.caches)
        label = f"{count(run.blocks, 'block'):>10} on {'all' if len(run.caches) == len(replicas) else holders:<7} "
        text = "…" * bool(run.first.position) + visible(state.watched.text(run.first.token_ids[:32]))
        yield Fact(Text(text), Text(label, palette.cached))
