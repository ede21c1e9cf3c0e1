"""The report from usage alone, for a person."""

import heapq

from rich.console import Console
from rich.text import Text

from inspector.analysis.usage import UsageAnalysis
from inspector.logs.request import Request
from inspector.report import listings, overview_terminal, prose, usage_prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, note, print_sections, table, title
from inspector.report.overview_prose import cost_method
from inspector.report.usage_prose import figure
from inspector.runtime.wording import count, visible

_ROWS = 24
_BAR_WIDTH = 20


def print_usage(console: Console, analysis: UsageAnalysis, shown: Disclosure, *, everything: bool) -> None:
    log = analysis.log
    sections = (
        _headline(analysis),
        _drops(analysis, everything),
        overview_terminal.timeline(analysis.overview),
        overview_terminal.groups(analysis.overview, shown, everything),
        _calls(analysis, everything),
        listings.skipped(log.skipped, log.num_skipped, shown, everything),
        listings.method(usage_prose.DEFINITION, cost_method(analysis.overview) + prose.inputs(log), everything),
    )
    print_sections(console, sections)


def _headline(analysis: UsageAnalysis) -> Section:
    rate, facts = usage_prose.headline(analysis)
    source = " (as reported)" * (analysis.reported.hit_rate is not None)
    skipped = f", {analysis.log.num_skipped:,} skipped" * bool(analysis.log.skipped)
    yield Text.assemble((rate, "bold"), (source, "yellow"), f"  {facts}", (skipped, "yellow"))
    yield Text(usage_prose.verdict(analysis), "yellow")
    yield from overview_terminal.money(analysis.overview)


def _drops(analysis: UsageAnalysis, everything: bool) -> Section:
    if not (drops := analysis.drops):
        return
    yield title("Where the cached count fell or stalled")
    listed = drops if everything else heapq.nlargest(_ROWS, drops, key=lambda drop: drop.lost_tokens)
    made = table("#", "tokens", "cached", "was", "lost, at most")
    made.add_column("the log shows", overflow="fold")
    for drop in sorted(listed, key=lambda drop: drop.request.index):
        call, was = drop.request, drop.previous.reported_cached_tokens
        numbers = map(figure, (call.reported_prompt_tokens, call.reported_cached_tokens, was, drop.lost_tokens))
        made.add_row(str(call.index), *numbers, Text(usage_prose.shown_at(drop), "cyan" if drop.signs else "dim"))
    yield made
    yield from listings.more(listed, len(drops))
    if not all(drop.signs for drop in drops):
        yield note(usage_prose.UNSEEN)


def _calls(analysis: UsageAnalysis, everything: bool) -> Section:
    if not analysis.reported.requests:
        return
    if len(analysis.calls) > _ROWS and not everything:
        yield title("Calls", f"--all lists the {len(analysis.calls):,}")
        return
    yield title("Calls")
    made, dropped = table("#", "tokens", "cached"), {drop.request.index for drop in analysis.drops}
    for name in ("", "time (UTC)", "model"):
        made.add_column(name, no_wrap=True)
    longest = max(call.reported_prompt_tokens or 0 for call in analysis.calls)
    for call in analysis.calls:
        numbers = map(figure, (call.reported_prompt_tokens, call.reported_cached_tokens))
        number = Text(str(call.index), "bold red" if call.index in dropped else "")
        made.add_row(
            number,
            *numbers,
            _bar(call, longest),
            Text(usage_prose.when(call), "dim"),
            Text(visible(call.model or "")[:28], "dim"),
        )
    yield made
    yield note("█ cached  ▒ computed")


def _bar(call: Request, longest: int) -> Text:
    if call.reported_cached_tokens is None:
        return Text()
    whole, cached = (
        round(_BAR_WIDTH * min(n or 0, longest) / longest)
        for n in (call.reported_prompt_tokens, call.reported_cached_tokens)
    )
    return Text.assemble(("█" * cached, "green"), ("▒" * (whole - cached), "yellow"))


def print_call(console: Console, call: Request, analysis: UsageAnalysis | None) -> None:
    """`explain`, for a request that is not replayed."""
    print_sections(console, [_call(call, analysis)])


def _call(call: Request, analysis: UsageAnalysis | None) -> Section:
    yield title(f"Request {call.index}", f"line {call.place.line:,} of {visible(call.place.file)}")
    if tokens := call.reported_prompt_tokens:
        yield Text(f"The server reported {figure(call.reported_cached_tokens)} of {count(tokens, 'token')} cached.")
    for drop in analysis.drops if analysis else ():
        if drop.request.index == call.index:
            before = drop.previous
            had = f"had {figure(before.reported_cached_tokens)} of {figure(before.reported_prompt_tokens)} cached"
            yield Text(
                f"#{before.index}, the call before it, {had}. Between them the log shows {usage_prose.shown_at(drop)}."
            )
    yield from (note(caveat.text, 0) for caveat in call.caveats if caveat.partial or not caveat.estimate)
