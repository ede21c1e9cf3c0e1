"""Cost, the timeline and groups, in a terminal."""

from collections.abc import Sequence

from rich.text import Text

from inspector.analysis.overview import Overview
from inspector.report import listings
from inspector.report import overview_prose as words
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, share_bar, table, title
from inspector.runtime.wording import dollars, visible

_HEIGHT = 3
_ROWS = 10
_MARGIN = 7


def money(overview: Overview, saved_cost: float | None = None, saved_tokens: int | None = None) -> Section:
    if sentence := words.cost_sentence(overview, saved_cost):
        yield Text.assemble(("Input cost ", "bold"), sentence)
    if sentence := words.prefill_sentence(overview, saved_tokens):
        yield Text.assemble(("Prefill time ", "bold"), sentence)


def timeline(overview: Overview, onsets: Sequence[tuple[int, float]] = ()) -> Section:
    """`onsets` are findings' numbers, each with the time at which it began."""
    if not words.has_plot(overview):
        return
    width, first, last = overview.bucket_seconds, *map(words.start_of, (overview.timeline[0], overview.timeline[-1]))
    rates = {round((words.start_of(part) - first) / width): part.hit_rate for part in overview.timeline}
    buckets = max(rates) + 1
    columns = max(1, min(3, 64 // buckets))
    yield title("Over time", words.timeline_caption(overview))
    for row in reversed(range(_HEIGHT)):
        line = Text(f"{'100%' if row == _HEIGHT - 1 else '0%' * (not row):>{_MARGIN - 1}} ", "dim", no_wrap=True)
        for at in range(buckets):
            # A bucket that never hit keeps a sliver, which tells it from one with no requests.
            eighths = min(max(max(round(rates[at] * _HEIGHT * 8), 1) - 8 * row, 0), 8) if at in rates else 0
            line.append(" ▁▂▃▄▅▆▇█"[eighths] * columns, "not dim " + ("green" if rates.get(at, 0) >= 0.5 else "red"))
        yield line
    start, end = words.moment(first, width), words.moment(last, width)
    yield Text(
        " " * _MARGIN + start + end.rjust(max(buckets * columns - len(start), len(end) + 2)), "dim", no_wrap=True
    )
    marks = ""
    for number, time in sorted(onsets, key=lambda onset: onset[1]):
        marks = marks.ljust(_MARGIN + int((time - first) // width) * columns) + f"↑ {number} "
    if marks:
        yield Text(f"{marks}began", "yellow", no_wrap=True)


def groups(overview: Overview, shown: Disclosure, everything: bool) -> Section:
    if not overview.group_by:
        return
    yield title(f"By {visible(overview.group_by)}", words.groups_caption(overview))
    has_cost, has_losses = overview.cost is not None, any(part.lost_tokens for part in overview.groups)
    made = table("requests", "tokens", *["lost"] * has_losses, *["cost"] * has_cost, "hit rate")
    made.add_column(width=8)
    made.add_column(no_wrap=True, max_width=40)
    listed = overview.groups if everything else overview.groups[:_ROWS]
    for part in listed:
        cells = [f"{part.requests:,}", f"{part.prompt_tokens:,}", *[f"{part.lost_tokens:,}"] * has_losses]
        cells += ["?" if part.cost is None else dollars(part.cost)] * has_cost
        name = shown.group(overview.group_by, part.key)
        made.add_row(
            *cells, f"{part.hit_rate:.1%}", share_bar(part.hit_rate, 8, "green"), Text(visible(name or "(none)"))
        )
    yield made
    yield from listings.more(listed, len(overview.groups))
