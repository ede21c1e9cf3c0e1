"""The report for a person. Everything from a log goes through `visible` and is printed as Text, never as markup."""

import heapq
from collections.abc import Callable, Iterator
from statistics import median

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inspector.analysis.first_token import HIT_DEFINITION
from inspector.analysis.result import Analysis, Outcome
from inspector.logs.encoded import Encoded
from inspector.logs.format_names import TITLES
from inspector.report.as_json import HIT_RATE_DEFINITION
from inspector.wording import block_bar, count, milliseconds, miss_label, tenant_name, visible

# A prompt's tokens from one position to another, as text.
Quote = Callable[[Encoded, int, int], str]

# A log of up to this many prompts is listed whole.
_WHOLE_LOG = 24
_ROWS = 12
_DIFFERENCES = 5
_BAR_WIDTH = 30
_QUOTED_TOKENS = 60
_MISS_LEGEND = {
    "unseen": "no earlier prompt began with this block",
    "evicted": "an earlier prompt did, but the block was evicted",
    "tenant": "an earlier prompt did, but for another tenant, model or adapter",
}


def print_report(console: Console, analysis: Analysis, quote: Quote) -> None:
    sections = (
        _headline(analysis),
        _against_server(analysis),
        _shared_prefixes(analysis, quote),
        _matched_blocks(analysis, console.width),
        _leading_misses(analysis, quote),
        _skipped(analysis),
    )
    for number, section in enumerate(filter(None, map(list, sections))):
        if number:
            console.print()
        for part in section:
            # Rich pads lines to the full width, which only litters a pipe.
            for line in console.render_lines(part, pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
                text.rstrip()
                console.print(text, soft_wrap=True)


def _title(title: str, aside: str = "") -> Text:
    return Text.assemble((title, "bold"), (f"  {aside}", "dim"))


def _note(text: str) -> Padding:
    return Padding(Text(text, "dim"), (0, 0, 0, 2))


def _table(*numbers: str, expand: bool = False) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2), expand=expand)
    for header in numbers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _headline(analysis: Analysis) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"Hit rate {analysis.hit_rate:.1%}", "bold"),
        (" (an estimate)" if analysis.estimated else "", "yellow"),
        f"  {analysis.cached_tokens:,} of {analysis.prompt_tokens:,} prompt tokens, "
        f"in {count(len(analysis.outcomes), 'request')}",
        (f", {len(analysis.skipped):,} skipped" if analysis.skipped else "", "yellow"),
    )
    if analysis.engine:
        times = {"hit": analysis.first_token_times(hit=True), "miss": analysis.first_token_times(hit=False)}
        medians = [f"{kind} {milliseconds(median(ms))} (of {len(ms):,})" for kind, ms in times.items() if ms]
        yield Text.assemble(("First token", "bold"), f"  median {', '.join(medians)}", (f"; {HIT_DEFINITION}", "dim"))
    yield _note(f"The rate is {HIT_RATE_DEFINITION}.")
    pool = "unlimited blocks" if analysis.cache.num_blocks is None else count(analysis.cache.num_blocks, "block")
    facts = [f"{analysis.cache.rules} cache", f"{pool} of {count(analysis.cache.block_size, 'token')}"]
    if analysis.cache.num_blocks is not None:
        facts.append(f"{analysis.evictions:,} evicted")
    facts.append("in time order" if analysis.by_time else "in file order")
    yield _note(" · ".join(facts))
    if engine := analysis.engine:
        yield _note(f"Measured with {visible(engine.model)} on {engine.device} in {engine.dtype}.")
    elif analysis.tokenizer:
        yield _note(f"Tokenized with {visible(analysis.tokenizer)}.")
    for given in analysis.inputs[:_ROWS]:
        taken = [TITLES[name] + (f" ({n:,})" if len(given.formats) > 1 else "") for name, n in given.formats.items()]
        yield _note(f"Read {visible(given.file)} as {' and '.join(taken) or 'holding no request'}.")
    if len(analysis.inputs) > _ROWS:
        yield _note(f"… and {count(len(analysis.inputs) - _ROWS, 'more file')}. --json lists them all.")


def _against_server(analysis: Analysis) -> Iterator[RenderableType]:
    comparison = analysis.comparison()
    if comparison is None:
        return
    equal = comparison.requests - len(comparison.differing)
    yield _title("Against the server's own counts", f"{equal:,} of {count(comparison.requests, 'request')} equal")
    totals = f"Cached tokens: {comparison.predicted_tokens:,} predicted, {comparison.reported_tokens:,} reported."
    yield Padding(Text(totals), (0, 0, 0, 2))
    if not comparison.differing:
        return
    table = _table("#", "tokens", "predicted", "reported", "difference")
    table.add_column("line", no_wrap=True, style="dim")
    for outcome in comparison.differing[:_DIFFERENCES]:
        reported = outcome.reported or 0
        numbers = (f"{number:,}" for number in (outcome.prompt_tokens, outcome.cached_tokens, reported))
        table.add_row(str(outcome.index), *numbers, f"{reported - outcome.cached_tokens:+,}", _line(analysis, outcome))
    yield table
    yield _note(
        "Check --block-size and --num-blocks first. Beyond those, a server hits more when its cache was warm, and "
        "less with several replicas, other traffic, or a gateway that rewrites prompts."
    )


def _shared_prefixes(analysis: Analysis, quote: Quote) -> Iterator[RenderableType]:
    yield _title("Most shared prefixes")
    if not analysis.shared_prefixes:
        yield _note("No two prompts of one tenant begin with the same full block.")
        return
    table = _table("requests", "tokens", "first", expand=True)
    examples = [analysis.outcomes[prefix.example].prompt for prefix in analysis.shared_prefixes]
    tenants = any(example.request.salt for example in examples)
    if tenants:
        table.add_column("tenant", no_wrap=True, max_width=12)
    table.add_column("text (… continues a shorter shared prefix)", ratio=1, no_wrap=True)
    size = analysis.cache.block_size
    for prefix, example in zip(analysis.shared_prefixes, examples, strict=True):
        start, end = prefix.inherited_blocks * size, prefix.blocks * size
        quoted = quote(example, start, min(end, start + _QUOTED_TOKENS * example.tokens_per_id))
        text = Text(("…" if start else "") + visible(quoted), "cyan")
        tenant = [Text(tenant_name(example.request.salt))] if tenants else []
        table.add_row(f"{prefix.requests:,}", f"{end:,}", f"#{prefix.example}", *tenant, text)
    yield table


def _matched_blocks(analysis: Analysis, width: int) -> Iterator[RenderableType]:
    shown = list(analysis.outcomes.values())
    if len(shown) > _WHOLE_LOG:
        yield _title("Matched blocks", f"the {_ROWS} of {len(shown):,} prompts with the most uncached tokens")
        shown = heapq.nlargest(_ROWS, shown, key=lambda outcome: outcome.prompt_tokens - outcome.cached_tokens)
    else:
        yield _title("Matched blocks")
    tenants = any(outcome.prompt.request.salt for outcome in shown)
    table = _table("#", "tokens", "matched", *(["first token"] if analysis.engine else []))
    if tenants:
        table.add_column("tenant", no_wrap=True, max_width=12)
    table.add_column("  blocks", no_wrap=True)
    table.add_column("line", no_wrap=True, style="dim")
    bar_width = max(8, min(_BAR_WIDTH, width - 42 - 13 * bool(analysis.engine) - 14 * tenants))
    for outcome in shown:
        matched = outcome.cached_tokens // analysis.cache.block_size
        full, rest = divmod(outcome.prompt_tokens, analysis.cache.block_size)
        hit, computed, partial = block_bar(matched, full, bool(rest), bar_width)
        cells: list[RenderableType] = [str(outcome.index), f"{outcome.prompt_tokens:,}", f"{matched}/{full}"]
        if outcome.ttft_ms is not None:
            cells.append(milliseconds(outcome.ttft_ms))
        if tenants:
            cells.append(Text(tenant_name(outcome.prompt.request.salt)))
        flag = ("! " if outcome.leading_miss else "  ", "bold red")
        table.add_row(
            *cells,
            Text.assemble(flag, (hit, "green"), (computed, "yellow"), (partial, "dim")),
            _line(analysis, outcome),
        )
    yield table
    yield _note("█ matched  ▒ computed  ░ partial  ! leading block missed")


def _leading_misses(analysis: Analysis, quote: Quote) -> Iterator[RenderableType]:
    misses = analysis.leading_misses
    yield _title("Leading-block misses", f"{len(misses):,} of {count(len(analysis.outcomes), 'prompt')}")
    if not misses:
        return
    shown = misses if len(misses) <= _WHOLE_LOG else misses[:_ROWS]
    table = _table("#", expand=True)
    table.add_column("why", no_wrap=True)
    table.add_column("first block", ratio=1, overflow="fold")
    labels = set()
    for outcome in shown:
        assert outcome.leading_miss is not None
        label, earlier = miss_label(outcome.leading_miss), outcome.leading_miss.earlier
        labels.add(label)
        why = label if earlier is None else f"{label} (#{earlier})"
        table.add_row(str(outcome.index), why, _first_block(outcome, analysis.cache.block_size, quote))
    yield table
    if len(shown) < len(misses):
        yield _note(f"… and {len(misses) - len(shown):,} more. --per-request FILE lists every prompt.")
    yield from (_note(f"{label}: {meaning}") for label, meaning in _MISS_LEGEND.items() if label in labels)


def _line(analysis: Analysis, outcome: Outcome) -> Text:
    place = outcome.prompt.request.place
    return Text(visible(str(place).rpartition("/")[2]) if len(analysis.inputs) > 1 else str(place.line))


def _first_block(outcome: Outcome, block_size: int, quote: Quote) -> Text:
    shown = min(block_size, _QUOTED_TOKENS * outcome.prompt.tokens_per_id)
    return Text(visible(quote(outcome.prompt, 0, shown)) + ("…" if shown < block_size else ""), "cyan")


def _skipped(analysis: Analysis) -> Iterator[RenderableType]:
    if not analysis.skipped:
        return
    yield _title("Skipped", f"{count(len(analysis.skipped), 'record')}, not in the figures above")
    for skip in analysis.skipped[:_ROWS]:
        yield Padding(Text.assemble((visible(str(skip.place)), "yellow"), "  ", visible(skip.reason)), (0, 0, 0, 2))
    if len(analysis.skipped) > _ROWS:
        yield _note(f"… and {len(analysis.skipped) - _ROWS:,} more. --json lists them all.")
