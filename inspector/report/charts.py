"""The hit rate over time, and against the cache's size."""

from rich.text import Text

from inspector.analysis.capacity import ENOUGH
from inspector.analysis.remedies import most_on_a_gpu
from inspector.analysis.sums import NOTABLE
from inspector.logs.times import is_relative
from inspector.report.parts import Chart, Column, Section, Title, column_glyph
from inspector.report.prose import moment, unfixed
from inspector.report.view import View
from inspector.runtime.wording import count, dollars, short_number, span

_TIMELINE_HEIGHT, _CURVE_HEIGHT = 3, 4
_MARGIN = 7
_MOST_ONSETS = 5


def timeline(view: View) -> Section:
    buckets, seconds = view.analysis.overview.timeline, view.analysis.overview.bucket_seconds
    # With a request or two in each bucket, it would show only noise.
    if len(buckets) < 4 or sum(sums.requests for sums in buckets.values()) < 20:
        return
    first, busiest = min(buckets), max(sums.prompt_tokens for sums in buckets.values())
    differs = any(sums.reported and abs(sums.reported_rate - sums.hit_rate) > NOTABLE for sums in buckets.values())
    columns = [
        Column(
            round((start - first) / seconds),
            sums.hit_rate,
            "green" if sums.hit_rate >= 0.5 else "red",
            label := moment(start, seconds),
            f"{label}: {sums.hit_rate:.1%} of {sums.prompt_tokens:,} tokens, in {count(sums.requests, 'request')}"
            + (f", {dollars(sums.cost)}" if sums.priced else ""),
            sums.prompt_tokens / busiest,
            sums.reported_rate if differs and sums.reported else None,
        )
        for start, sums in buckets.items()
    ]
    onsets = [
        (int((finding.onset.request.time - first) // seconds), number)
        for number, finding in enumerate(view.analysis.findings, 1)
        if finding.onset and finding.onset.before and finding.onset.request.time is not None
    ][:_MOST_ONSETS]
    zone = "" if is_relative(first) else ", in UTC"
    yield Title("Over time", f"the hit rate for each {span(seconds).removeprefix('1 ')}{zone}")
    caption = "The lower strip shows how many tokens were sent." + (
        " Dots are the server's own rate." if differs else ""
    )
    marks = [(place, f"finding {number} began") for place, number in onsets]
    yield Chart(columns, marks, caption, _timeline_lines(columns, onsets))


def _timeline_lines(columns: list[Column], onsets: list[tuple[int, int]]) -> list[Text]:
    places, lines = columns[-1].place + 1, []
    width = max(1, min(3, 64 // places))
    for row in reversed(range(_TIMELINE_HEIGHT)):
        scale = {_TIMELINE_HEIGHT - 1: "100%", 0: "0%"}.get(row, "")
        lines.append(line := Text(f"{scale:>{_MARGIN - 1}} ", "dim", no_wrap=True))
        for column in columns:
            # A bucket that never hit keeps a sliver, which tells it from one with no requests.
            glyph = column_glyph(max(round(column.rate * _TIMELINE_HEIGHT * 8), 1), row)
            line.append(" " * (_MARGIN + column.place * width - len(line)))
            line.append(glyph * width, f"not dim {column.style}")
    start, end, arrows = columns[0].label, columns[-1].label, ""
    axis = " " * _MARGIN + start + end.rjust(max(places * width - len(start), len(end) + 2))
    for place, number in sorted(onsets):
        arrows = arrows.ljust(_MARGIN + place * width) + f"↑ {number} "
    lines.append(Text(axis, "dim", no_wrap=True))
    return [*lines, Text(f"{arrows}began", "yellow", no_wrap=True)] if arrows else lines


def capacity(view: View) -> Section:
    found, facts = view.analysis.capacity, view.analysis.facts
    if not (found and found.ceiling):
        return
    sizes, points = found.sizes, found.curve
    each = " on each replica" if facts.replicas > 1 else ""
    sentence = (
        f"{sizes.text(found.enough)}{each} reach {ENOUGH:.0%} of the ceiling of {found.ceiling:.1%}{sizes.proviso}"
    )
    fits = facts.unit == "token" or found.enough <= most_on_a_gpu(sizes.deployment)
    sentence += (proviso := unfixed(view.analysis))
    resizing = [at for at, one in enumerate(view.analysis.findings, 1) if one.delta and one.cause.kind == "eviction"]
    if proviso and resizing and view.analysis.history.is_whole:
        sentence += f". Finding {resizing[0]} has the size for the fixed ones."
    elif sizes.now and found.enough <= sizes.now:
        sentence += f", and it has {sizes.now:,}."
    else:
        sentence += f": {sizes.flag(found.enough)}." if fits else ", which is more than one GPU is likely to hold."
    yield Title(
        "Cache size", sentence if sizes.deployment.cache.block_bytes else f"{sentence} Pass --model to see GiB."
    )
    if len({rate for _, rate in points}) < 2:
        return
    columns = [
        Column(
            at, rate, "yellow" if size == sizes.now else "green", short_number(size), f"{sizes.text(size)}: {rate:.1%}"
        )
        for at, (size, rate) in enumerate(points)
    ]
    labels = {sizes.unit: [column.label for column in columns]}
    if sizes.unit != "MiB" and (most := sizes.bytes(points[-1][0])):
        unit, scale = ("GiB", 2**30) if most >= 2**30 else ("MiB", 2**20)
        amounts = ((sizes.bytes(size) or 0) / scale for size, _ in points)
        labels[unit] = [f"{amount:.{0 if amount >= 10 else 1 if amount >= 1 else 2}f}" for amount in amounts]
    width, highest = max(5, *(len(label) + 1 for row in labels.values() for label in row)), max(r for _, r in points)
    lines = [Text(" " * 9, no_wrap=True) for _ in range(_CURVE_HEIGHT)]
    for column in columns:
        for row, line in enumerate(reversed(lines)):
            glyph = column_glyph(round(column.rate / highest * _CURVE_HEIGHT * 8), row)
            line.append(" " + glyph * (width - 1), column.style)
    lines.append(Text("  rate   " + "".join(f"{rate:>{width}.0%}" for _, rate in points), no_wrap=True))
    for unit, texts in labels.items():
        lines.append(Text(f"  {unit:<7}" + "".join(f"{label:>{width}}" for label in texts), "dim", no_wrap=True))
    marks = [(at, "now") for at, (size, _) in enumerate(points) if size == sizes.now]
    lines += (Text(f"{'↑ now':>{9 + width * (at + 1)}}", "yellow", no_wrap=True) for at, _ in marks)
    yield Chart(columns, marks, f"The hit rate at each size, in {sizes.unit}.", lines, is_curve=True)
