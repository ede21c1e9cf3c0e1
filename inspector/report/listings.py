"""The report's tables of requests, prefixes, groups and tenants."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath

from rich.console import RenderableType
from rich.text import Text

from inspector.analysis.overview import Groups
from inspector.analysis.sums import Sums
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.times import date_of
from inspector.report import prose
from inspector.report.parts import Bar, Number, Section, Title, indented, note, share_bar, table
from inspector.report.view import View
from inspector.runtime.wording import block_bar, count, dollars, milliseconds, span, visible

# A log of up to this many prompts is listed whole.
_WHOLE_LOG = 24
_ROWS = 5
_PREFIXES = 3
# A long log's prompts are read again one by one, so even a page quotes only this many.
_MOST_QUOTED = 50
_BLOCK_BAR, _TOKEN_BAR = 24, 20
_QUOTED_IDS = 60
_UNSEEN = (
    "Where it shows no cause, the part of the prompt that it lacks may have changed, or the provider may have "
    "evicted the prefix or chosen another machine. Whole requests would tell: `prefix-inspect proxy` logs them."
)


def drops(view: View) -> Section:
    if not (every := view.analysis.conclusion.drops):
        return
    listed = sorted(every, key=lambda drop: (drop.lost_cost or 0, drop.lost_tokens), reverse=True)
    listed = listed[: view.limit(2 * _ROWS)]
    yield Title("Breaks", "the calls that read less than their conversation had cached, dearest first")
    made = table("#", "cached", "lost", "cost")
    for name in ("time (UTC)", "session"):
        made.add_column(name, no_wrap=True)
    made.add_column("cause", overflow="fold")
    for drop in listed:
        call, cause = drop.request, prose.break_name(drop)
        if drop.gap_seconds and "idle" in drop.signs:
            cause += f" ({span(drop.gap_seconds)} idle)"
        # Many ids begin with their time, so their ends tell them apart.
        session = f"{PureWindowsPath(call.project or '').name[:16]} {(call.session or '')[-8:]}".strip()
        session = view.redactor.group(call.session) or "" if view.redactor.redact else session
        made.add_row(
            str(call.index),
            *map(prose.figure, (call.reported_cached_tokens, drop.lost_tokens)),
            "?" if drop.lost_cost is None else dollars(drop.lost_cost),
            Text(f"{date:%m-%d %H:%M}" if (date := date_of(call)) else "", "dim"),
            Text(visible(session) + (" ↳" if call.thread else ""), "dim"),
            Text(cause, "dim" if cause == prose.NO_SIGN else "cyan"),
        )
    yield made
    yield from view.more(listed, len(every))
    if any(prose.break_name(drop) == prose.NO_SIGN for drop in listed):
        yield note(_UNSEEN)


def against_server(view: View) -> Section:
    sums, options = view.analysis.history.sums, view.analysis.facts.options
    if not view.analysis.is_compared:
        return
    equal = f"{sums.reported - sums.differing:,} of {count(sums.reported, 'request')} equal"
    yield Title("Against the server's own counts", equal)
    predicted = f"{sums.predicted_cached_tokens:,} predicted ({sums.predicted_rate:.1%})"
    yield indented(
        Text(f"Cached tokens: {predicted}, {sums.reported_cached_tokens:,} reported ({sums.reported_rate:.1%}).")
    )
    if view.analysis.facts.is_what_if or not sums.differing:
        return
    made = table("#", "tokens", "predicted", "reported", "difference")
    for report in view.analysis.history.differing[:_ROWS]:
        reported = report.reported or 0
        numbers = (f"{number:,}" for number in (report.prompt_tokens, report.cached_tokens, reported))
        made.add_row(str(report.index), *numbers, f"{reported - report.cached_tokens:+,}")
    yield made
    if options:
        yield note(
            f"Check the warnings, {options} first. Beyond those, a server hits more when its cache "
            "was warm, and less with several replicas, other traffic, or a gateway that rewrites prompts."
        )


def groups(view: View) -> Section:
    for found in view.analysis.overview.groups:
        order = "the dearest first" if found.is_dearest_first else "those that lose most first"
        yield Title(f"By {visible(found.by)}", f"{count(len(found.sums), 'group')}, {order}")
        rows = [(visible(_group_name(view, found, key) or "(none)"), sums) for key, sums in found.sums.items()]
        yield from _sums_table(view, rows, 2 * _ROWS, "", has_money=True)


def _group_name(view: View, found: Groups, key: str | None) -> str | None:
    """A long name is cut at its end, so a folder's own name comes first."""
    if key is None or view.redactor.redact:
        return view.redactor.group(key) if found.is_private else view.redactor.model(key)
    if found.by == "session" and (project := view.analysis.overview.projects.get(key)):
        return f"{PureWindowsPath(project).name} {key}"
    if found.by == "project" and (folder := PureWindowsPath(key).name) not in ("", key):
        return f"{folder} {key}"
    return key


def tenants(view: View) -> Section:
    if every := view.analysis.overview.tenants:
        yield Title("Tenants")
        rows = [(view.redactor.tenant(salt), sums) for salt, sums in every.items()]
        yield from _sums_table(view, rows, _ROWS, "tenant", has_money=False)


def _sums_table(view: View, rows: Sequence[tuple[str, Sums]], most: int, heading: str, *, has_money: bool) -> Section:
    columns = {"requests": [f"{sums.requests:,}" for _, sums in rows]}
    columns["tokens"] = [f"{sums.prompt_tokens:,}" for _, sums in rows]
    if has_money and any(sums.lost_tokens for _, sums in rows):
        columns["lost"] = [f"{sums.lost_tokens:,}" for _, sums in rows]
    if has_money and any(sums.priced for _, sums in rows):
        columns["cost"] = [dollars(sums.cost) if sums.priced else "?" for _, sums in rows]
    made, listed = table(*columns, "hit rate"), rows[: view.limit(most)]
    made.add_column(width=8)
    made.add_column(heading, no_wrap=True, max_width=40)
    for (name, sums), *cells in zip(listed, *columns.values(), strict=False):
        made.add_row(*cells, f"{sums.hit_rate:.1%}", share_bar(sums.hit_rate), Text(name))
    yield made
    yield from view.more(listed, len(rows))


def shared_prefixes(view: View) -> Section:
    analysis, redactor = view.analysis, view.redactor
    if analysis.shared_prefixes is None:
        return
    prefixes, size = analysis.shared_prefixes[: view.limit(_PREFIXES)], analysis.facts.block_size
    yield Title("Most shared prefixes", "" if prefixes else "no two prompts of one tenant begin with the same block")
    made = table("requests", "tokens", "first", expand=True)
    made.add_column("" if redactor.redact else "text (… continues a shorter one)", ratio=1, no_wrap=True)
    for prefix in prefixes:
        example = analysis.history[prefix.example].prompt
        start, end = prefix.inherited_blocks * size, prefix.blocks * size
        quoted = redactor.text(example, start, min(end, start + example.tokens_in(_QUOTED_IDS)))
        tenant = f"{redactor.tenant(example.request.salt)}: " if example.request.salt else ""
        text = Text.assemble((tenant, "magenta"), (f"…{quoted}" if start and quoted else quoted, "cyan"))
        made.add_row(f"{prefix.requests:,}", f"{end:,}", f"#{prefix.example}", text)
    if prefixes:
        yield made


def requests(view: View) -> Section:
    history, facts = view.analysis.history, view.analysis.facts
    if not (history.sums.prompt_tokens or view.analysis.overview.lengths_only.requests):
        return
    title, noun = ("Matched blocks", " prompts") if facts.is_own_server else ("Calls", "")
    if len(history) <= (view.limit(_WHOLE_LOG) or len(history)):
        listed = list(history.values())
        yield Title(title)
    else:
        listed = history.worst[: view.limit(_ROWS)]
        yield Title(title, f"the {len(listed):,} of {len(history):,}{noun} with the most uncached tokens")
    longest = max(report.prompt_tokens for report in listed) or 1
    rows = [dict(_cells(report, view, report.prompt_tokens / longest)) for report in listed]
    made = table()
    for name, cell in rows[0].items():
        made.add_column(name, justify="right" if isinstance(cell, str | Number) else "left", no_wrap=True)
    for row in rows:
        made.add_row(*row.values())
    yield made
    if facts.is_own_server:
        marks = "! leading block missed  » early break"
        yield note(f"█ matched  ▒ computed  ░ partial  {marks}" if view.terminal_width else marks)
    elif view.terminal_width:
        yield note("█ read  ▒ written  ░ computed at the plain price" if facts.bills_writes else "█ cached  ▒ computed")


def _cells(report: MissReport, view: View, share: float) -> Iterator[tuple[str, RenderableType]]:
    """Each with its column's name. `share` is its length against the longest."""
    facts, counts, request = view.analysis.facts, report.counts, report.request
    stretches = [
        (counts.read, "green", "cached"),
        *((n, why.colour, f"{why.name}: {n:,}") for why, n in report.ledger.rows()),
    ]
    yield "#", Number(report.index, visible(str(request.place)))
    yield "tokens", prose.figure(counts.prompt or request.reported_prompt_tokens)
    if facts.is_own_server:
        matched, (full, rest) = counts.read // facts.block_size, divmod(counts.prompt, facts.block_size)
        yield "matched", f"{matched}/{full}"
        room = (view.terminal_width or 0) - 50
        if report.ttft_ms is not None:
            room -= 13
            yield "first token", milliseconds(report.ttft_ms)
        hit, computed, partial = block_bar(matched, full, bool(rest), max(8, min(_BLOCK_BAR, room)))
        flag = Text("! " if report.leading_miss else "» " if report.early_break else "  ", "bold red")
        if not view.terminal_width:
            yield "", flag
        yield (
            "  blocks",
            Bar(Text.assemble(flag, (hit, "green"), (computed, "yellow"), (partial, "dim")), stretches, share),
        )
    elif facts.bills_writes:
        yield from (("read", f"{counts.read:,}"), ("written", f"{counts.written:,}"))
        read, paid = (round(_TOKEN_BAR * n / counts.prompt) for n in (counts.read, counts.read + counts.written))
        glyphs = Text.assemble(
            ("█" * read, "green"), ("▒" * (paid - read), "yellow"), ("░" * (_TOKEN_BAR - paid), "dim")
        )
        yield "", Bar(glyphs, stretches, share)
    else:
        yield "cached", prose.figure(report.reported)
        whole, read = round(_TOKEN_BAR * share), round(_TOKEN_BAR * share * counts.read / max(counts.prompt, 1))
        yield "", Bar(Text.assemble(("█" * read, "green"), ("▒" * (whole - read), "yellow")), stretches, share)
    if facts.unit:
        yield "cause", Text(prose.why(report, view.analysis))
    else:
        yield "time (UTC)", Text(f"{date:%m-%d %H:%M:%S}" if (date := date_of(request)) else "", "dim")
        yield "model", Text(visible(view.redactor.model(request.model) or "")[:28], "dim")


def leading_misses(view: View) -> Section:
    analysis, history = view.analysis, view.analysis.history
    if not analysis.facts.is_own_server:
        return
    avoidable, first_seen = history.leading_misses.split(analysis.conclusion.confirmed)
    # The avoidable ones are what a short list is for.
    misses = avoidable + first_seen
    split = f": {len(first_seen):,} first seen, {len(avoidable):,} avoidable" if misses else ""
    yield Title("Leading-block misses", f"{len(misses):,} of {count(len(history), 'prompt')}{split}")
    all_fit = len(misses) <= (view.limit(2 * _ROWS, _MOST_QUOTED) or len(misses))
    listed = sorted(misses) if all_fit else misses[: view.limit(_ROWS, _MOST_QUOTED) or 0]
    made = table("#", expand=True)
    made.add_column("why", no_wrap=True)
    heading = "" if view.redactor.redact else "first block"
    made.add_column(heading, ratio=1, no_wrap=not view.everything, overflow="fold" if view.everything else "ellipsis")
    for report in map(history.__getitem__, listed):
        quoted = view.redactor.text(
            report.prompt, 0, min(analysis.facts.block_size, report.prompt.tokens_in(_QUOTED_IDS))
        )
        made.add_row(str(report.index), prose.why(report, analysis), Text(quoted, "cyan"))
    if listed:
        yield made
    yield from view.more(listed, len(misses))
    if breaks := history.early_breaks:
        examples = ", ".join(f"#{index}" for index in heapq.nsmallest(3, breaks))
        yield Title(
            "Early breaks", f"{len(breaks):,}, such as {examples}: the match ends near the front of repeated text"
        )


def skipped(view: View) -> Section:
    records, number = view.analysis.skipped, view.analysis.num_skipped
    if not records:
        return
    yield Title("Skipped", f"{count(number, 'record')}, not in the figures above")
    listed = records[: view.limit(2 * _ROWS)]
    for skip in listed:
        yield indented(Text.assemble((visible(str(skip.place)), "yellow"), "  ", visible(view.redactor.reason(skip))))
    if number > len(records):
        yield note(f"… and {number - len(listed):,} more. Only the first {len(records):,} are kept for --all.")
    else:
        yield from view.more(listed, number)
