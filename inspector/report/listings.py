"""The terminal report's tables of requests, prefixes and tenants."""

import heapq
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from inspector.analysis.result import Analysis
from inspector.logs.request import Skipped
from inspector.report import prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, indented, note, share_bar, table, title
from inspector.runtime.wording import block_bar, count, milliseconds, visible

# A log of up to this many prompts is listed whole.
_WHOLE_LOG = 24
_ROWS = 5
_PREFIXES = 3
_METHOD_LINES = 9
_BAR_WIDTH = 24
_QUOTED_IDS = 60


def more(shown: Sequence[object], total: int) -> Section:
    if len(shown) < total:
        yield note(f"… and {total - len(shown):,} more. --all lists them.")


def against_server(analysis: Analysis) -> Section:
    comparison = analysis.comparison
    if comparison is None:
        return
    equal = comparison.requests - comparison.num_differing
    yield title("Against the server's own counts", f"{equal:,} of {count(comparison.requests, 'request')} equal")
    yield indented(
        Text(
            f"Cached tokens: {comparison.predicted_tokens:,} predicted ({comparison.predicted_rate:.1%}), "
            f"{comparison.reported_tokens:,} reported ({comparison.reported_rate:.1%})."
        )
    )
    if not comparison.differing:
        return
    made = table("#", "tokens", "predicted", "reported", "difference")
    for report in comparison.differing[:_ROWS]:
        reported = report.reported or 0
        numbers = (f"{number:,}" for number in (report.prompt_tokens, report.cached_tokens, reported))
        made.add_row(str(report.index), *numbers, f"{reported - report.cached_tokens:+,}")
    yield made
    if analysis.hosted:
        return
    options = "--slots and --cache-ram" if analysis.cache.slots else "--model, --block-size and --num-blocks"
    yield note(
        f"Check the warnings, {options} first. Beyond those, a server hits more when its cache "
        "was warm, and less with several replicas, other traffic, or a gateway that rewrites prompts."
    )


def tenants(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    every = analysis.tenants()
    if not every:
        return
    yield title("Tenants")
    made = table("requests", "tokens", "hit rate")
    made.add_column(width=8)
    made.add_column("tenant", no_wrap=True, max_width=40)
    listed = every if everything else every[:_ROWS]
    for tenant in listed:
        rate = tenant.cached_tokens / tenant.prompt_tokens
        numbers = (f"{tenant.requests:,}", f"{tenant.prompt_tokens:,}", f"{rate:.1%}")
        made.add_row(*numbers, share_bar(rate, 8, "green"), Text(shown.tenant(tenant.salt)))
    yield made
    yield from more(listed, len(every))


def shared_prefixes(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    prefixes = analysis.shared_prefixes[: None if everything else _PREFIXES]
    yield title("Most shared prefixes", "" if prefixes else "no two prompts of one tenant begin with the same block")
    if not prefixes:
        return
    made = table("requests", "tokens", "first", expand=True)
    made.add_column("" if shown.redact else "text (… continues a shorter one)", ratio=1, no_wrap=True)
    size = analysis.cache.block_size
    for prefix in prefixes:
        example = analysis.reports[prefix.example].prompt
        start, end = prefix.inherited_blocks * size, prefix.blocks * size
        quoted = shown.text(example, start, min(end, start + example.tokens_in(_QUOTED_IDS)))
        tenant = f"{shown.tenant(example.request.salt)}: " if example.request.salt else ""
        text = Text.assemble((tenant, "magenta"), ("…" * bool(start and quoted) + quoted, "cyan"))
        made.add_row(f"{prefix.requests:,}", f"{end:,}", f"#{prefix.example}", text)
    yield made


def matched_blocks(analysis: Analysis, everything: bool, width: int) -> Section:
    listed, size = analysis.tally.worst[:_ROWS], analysis.cache.block_size
    if (total := len(analysis.reports)) > _WHOLE_LOG and not everything:
        yield title("Matched blocks", f"the {_ROWS} of {total:,} prompts with the most uncached tokens")
    else:
        listed = analysis.reports.values()
        yield title("Matched blocks")
    made = table("#", "tokens", "matched", *(["first token"] if analysis.engine else []))
    made.add_column("  blocks", no_wrap=True)
    made.add_column("cause", no_wrap=True)
    bar_width = max(8, min(_BAR_WIDTH, width - 50 - 13 * bool(analysis.engine)))
    for report in listed:
        matched = report.cached_tokens // size
        full, rest = divmod(report.prompt_tokens, size)
        hit, computed, partial = block_bar(matched, full, bool(rest), bar_width)
        cells: list[RenderableType] = [str(report.index)]
        cells += [f"{report.prompt_tokens:,}", f"{matched}/{full}"]
        if report.ttft_ms is not None:
            cells.append(milliseconds(report.ttft_ms))
        flag = ("! " if report.leading_miss else "» " if report.early_break else "  ", "bold red")
        bar = Text.assemble(flag, (hit, "green"), (computed, "yellow"), (partial, "dim"))
        made.add_row(*cells, bar, prose.why(report, analysis))
    yield made
    yield note("█ matched  ▒ computed  ░ partial  ! leading block missed  » early break")


def leading_misses(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    misses, size = analysis.leading_misses, analysis.cache.block_size
    yield title("Leading-block misses", prose.miss_counts(analysis))
    if misses:
        # The avoidable ones are what a short list is for.
        listed = (
            misses
            if everything or len(misses) <= 2 * _ROWS
            else heapq.nsmallest(_ROWS, misses, key=lambda o: not o.cause(analysis.confirmed))
        )
        made = table("#", expand=True)
        made.add_column("why", no_wrap=True)
        made.add_column(
            "" if shown.redact else "first block",
            ratio=1,
            no_wrap=not everything,
            overflow="fold" if everything else "ellipsis",
        )
        for report in (analysis.reports[miss.index] for miss in listed):
            quoted = shown.text(report.prompt, 0, min(size, report.prompt.tokens_in(_QUOTED_IDS)))
            made.add_row(str(report.index), prose.why(report, analysis), Text(quoted, "cyan"))
        yield made
        yield from more(listed, len(misses))
    if breaks := analysis.early_breaks:
        examples = ", ".join(f"#{index}" for index in breaks[:3])
        yield title(
            "Early breaks", f"{len(breaks):,}, such as {examples}: the match ends near the front of repeated text"
        )


def skipped(records: Sequence[Skipped], number: int, shown: Disclosure, everything: bool) -> Section:
    """`number` counts those that were not kept too."""
    if not records:
        return
    yield title("Skipped", f"{count(number, 'record')}, not in the figures above")
    listed = records if everything else records[: 2 * _ROWS]
    for skip in listed:
        yield indented(Text.assemble((visible(str(skip.place)), "yellow"), "  ", visible(shown.reason(skip))))
    if number > len(records):
        yield note(f"… and {number - len(listed):,} more. Only the first {len(records):,} are kept for --all.")
    else:
        yield from more(listed, number)


def method(definition: str, lines: Sequence[str], everything: bool) -> Section:
    yield Text(f"The rate is {definition}.", "dim")
    yield from (Text(line, "dim") for line in (lines if everything else lines[:_METHOD_LINES]))
    if len(lines) > _METHOD_LINES and not everything:
        yield Text(f"… and {count(len(lines) - _METHOD_LINES, 'more file')}.", "dim")
