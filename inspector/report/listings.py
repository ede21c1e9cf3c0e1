"""The terminal report's tables of requests, prefixes and tenants."""

import heapq
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from inspector.analysis.result import Analysis, Outcome
from inspector.report import prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, indented, note, share_bar, table, title
from inspector.wording import block_bar, count, milliseconds, visible

# A log of up to this many prompts is listed whole.
_WHOLE_LOG = 24
_ROWS = 5
_PREFIXES = 3
_BAR_WIDTH = 24
_QUOTED_TOKENS = 60


def _more(shown: Sequence[object], total: int) -> Section:
    if len(shown) < total:
        yield note(f"… and {total - len(shown):,} more. --all lists them.")


def _line(analysis: Analysis, outcome: Outcome) -> Text:
    place = outcome.prompt.request.place
    return Text(visible(str(place).rpartition("/")[2]) if len(analysis.inputs) > 1 else str(place.line), "dim")


def against_server(analysis: Analysis) -> Section:
    comparison = analysis.comparison
    if comparison is None:
        return
    equal = comparison.requests - len(comparison.differing)
    yield title("Against the server's own counts", f"{equal:,} of {count(comparison.requests, 'request')} equal")
    yield indented(
        Text(f"Cached tokens: {comparison.predicted_tokens:,} predicted, {comparison.reported_tokens:,} reported.")
    )
    if not comparison.differing:
        return
    made = table("#", "tokens", "predicted", "reported", "difference", "line")
    for outcome in comparison.differing[:_ROWS]:
        reported = outcome.reported or 0
        numbers = (f"{number:,}" for number in (outcome.prompt_tokens, outcome.cached_tokens, reported))
        made.add_row(str(outcome.index), *numbers, f"{reported - outcome.cached_tokens:+,}", _line(analysis, outcome))
    yield made
    yield note(
        "Check the warnings, --block-size and --num-blocks first. Beyond those, a server hits more when its cache "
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
    yield from _more(listed, len(every))


def shared_prefixes(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    prefixes = analysis.shared_prefixes[: None if everything else _PREFIXES]
    yield title("Most shared prefixes", "" if prefixes else "no two prompts of one tenant begin with the same block")
    if not prefixes:
        return
    made = table("requests", "tokens", "first", expand=True)
    made.add_column("" if shown.redact else "text (… continues a shorter one)", ratio=1, no_wrap=True)
    size = analysis.cache.block_size
    for prefix in prefixes:
        example = analysis.outcomes[prefix.example].prompt
        start, end = prefix.inherited_blocks * size, prefix.blocks * size
        quoted = shown.text(example, start, min(end, start + _QUOTED_TOKENS * example.tokens_per_id))
        tenant = f"{shown.tenant(example.request.salt)}: " if example.request.salt else ""
        text = Text.assemble((tenant, "magenta"), ("…" * bool(start and quoted) + quoted, "cyan"))
        made.add_row(f"{prefix.requests:,}", f"{end:,}", f"#{prefix.example}", text)
    yield made


def matched_blocks(analysis: Analysis, everything: bool, width: int) -> Section:
    listed, size = list(analysis.outcomes.values()), analysis.cache.block_size
    if len(listed) > _WHOLE_LOG and not everything:
        yield title("Matched blocks", f"the {_ROWS} of {len(listed):,} prompts with the most uncached tokens")
        listed = heapq.nlargest(_ROWS, listed, key=lambda outcome: outcome.prompt_tokens - outcome.cached_tokens)
    else:
        yield title("Matched blocks")
    made = table("#", "line", "tokens", "matched", *(["first token"] if analysis.engine else []))
    made.add_column("  blocks", no_wrap=True)
    made.add_column("cause", no_wrap=True)
    bar_width = max(8, min(_BAR_WIDTH, width - 56 - 13 * bool(analysis.engine) - 16 * (len(analysis.inputs) > 1)))
    for outcome in listed:
        matched = outcome.cached_tokens // size
        full, rest = divmod(outcome.prompt_tokens, size)
        hit, computed, partial = block_bar(matched, full, bool(rest), bar_width)
        cells: list[RenderableType] = [str(outcome.index), _line(analysis, outcome)]
        cells += [f"{outcome.prompt_tokens:,}", f"{matched}/{full}"]
        if outcome.ttft_ms is not None:
            cells.append(milliseconds(outcome.ttft_ms))
        flag = ("! " if outcome.leading_miss else "» " if outcome.early_break else "  ", "bold red")
        bar = Text.assemble(flag, (hit, "green"), (computed, "yellow"), (partial, "dim"))
        made.add_row(*cells, bar, prose.why(outcome))
    yield made
    yield note("█ matched  ▒ computed  ░ partial  ! leading block missed  » early break")


def leading_misses(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    misses, size = analysis.leading_misses, analysis.cache.block_size
    yield title("Leading-block misses", prose.miss_counts(analysis))
    if misses:
        # The avoidable ones are what a short list is for.
        listed = misses if everything or len(misses) <= 2 * _ROWS else sorted(misses, key=lambda o: not o.cause)[:_ROWS]
        made = table("#", expand=True)
        made.add_column("why", no_wrap=True)
        made.add_column(
            "" if shown.redact else "first block",
            ratio=1,
            no_wrap=not everything,
            overflow="fold" if everything else "ellipsis",
        )
        for outcome in listed:
            quoted = shown.text(outcome.prompt, 0, min(size, _QUOTED_TOKENS * outcome.prompt.tokens_per_id))
            made.add_row(str(outcome.index), prose.why(outcome), Text(quoted, "cyan"))
        yield made
        yield from _more(listed, len(misses))
    if breaks := analysis.early_breaks:
        examples = ", ".join(f"#{outcome.index}" for outcome in breaks[:3])
        yield title(
            "Early breaks", f"{len(breaks):,}, such as {examples}: the match ends near the front of repeated text"
        )


def skipped(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    if not analysis.skipped:
        return
    yield title("Skipped", f"{count(len(analysis.skipped), 'record')}, not in the figures above")
    listed = analysis.skipped if everything else analysis.skipped[: 2 * _ROWS]
    for skip in listed:
        yield indented(Text.assemble((visible(str(skip.place)), "yellow"), "  ", visible(shown.reason(skip))))
    yield from _more(listed, len(analysis.skipped))
