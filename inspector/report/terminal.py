"""The report for a person: the answer first, then what it rests on."""

from statistics import median

from rich.console import Console
from rich.text import Text

from inspector.analysis.finding import effect_text
from inspector.analysis.first_token import HIT_DEFINITION
from inspector.analysis.result import Analysis
from inspector.report import hosted_listings, listings, overview_terminal, prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, evidence_table, indented, note, print_sections, share_bar, table, title
from inspector.report.overview_prose import onset_sentence
from inspector.report.verdict import is_healthy, verdict
from inspector.runtime.wording import count, milliseconds, short_number

_FINDINGS = 5
_CURVE_HEIGHT = 4
_LEDGER_STYLES = {"first_seen": "blue", "block_rounding": "dim"}


def print_report(console: Console, analysis: Analysis, shown: Disclosure, *, everything: bool) -> None:
    sections = (
        _headline(analysis),
        _findings(analysis, shown, everything),
        overview_terminal.timeline(analysis.overview, prose.onsets(analysis)[:_FINDINGS]),
        overview_terminal.groups(analysis.overview, shown, everything),
        _ledger(analysis),
        _exposure(analysis),
        listings.against_server(analysis),
        _capacity(analysis),
        _routers(analysis),
        listings.tenants(analysis, shown, everything),
        *(
            [hosted_listings.calls(analysis, everything)]
            if analysis.hosted
            else _blocks(analysis, shown, everything, console.width)
        ),
        listings.skipped(analysis.skipped, analysis.num_skipped, shown, everything),
        listings.method(prose.HIT_RATE_DEFINITION, prose.settings(analysis), everything),
    )
    print_sections(console, sections)


def _blocks(analysis: Analysis, shown: Disclosure, everything: bool, width: int) -> list[Section]:
    return [
        listings.shared_prefixes(analysis, shown, everything),
        listings.matched_blocks(analysis, everything, width),
        listings.leading_misses(analysis, shown, everything),
    ]


def _headline(analysis: Analysis) -> Section:
    yield Text.assemble(
        (f"Hit rate {analysis.hit_rate:.1%}", "bold"),
        (" (an estimate)" if analysis.estimated else "", "yellow"),
        f"  {analysis.cached_tokens:,} of {analysis.prompt_tokens:,} prompt tokens, "
        f"in {count(analysis.num_requests, 'request')}",
        (f", {analysis.num_skipped:,} skipped" if analysis.skipped else "", "yellow"),
    )
    yield Text(verdict(analysis), "green" if is_healthy(analysis) else "yellow")
    yield from overview_terminal.money(analysis.overview, analysis.prompts.saved_cost, analysis.prompts.saved_tokens)
    if sentence := prose.step_sentence(analysis):
        yield Text(sentence)
    if analysis.engine:
        times = {"hit": analysis.first_token_times(hit=True), "miss": analysis.first_token_times(hit=False)}
        medians = [f"{kind} {milliseconds(median(ms))} (of {len(ms):,})" for kind, ms in times.items() if ms]
        yield Text.assemble(("First token", "bold"), f"  median {', '.join(medians)}", (f"; {HIT_DEFINITION}", "dim"))


def _findings(analysis: Analysis, shown: Disclosure, everything: bool) -> Section:
    findings = analysis.findings if everything else analysis.findings[:_FINDINGS]
    mixed = prose.has_applications(analysis)
    for number, finding in enumerate(findings, 1):
        cause = finding.cause
        if number > 1:
            yield Text()
        yield Text.assemble(
            (f"{number}. {cause.title}", "bold"), (f"  {cause.where}", "cyan"), (f"  {cause.name}", "dim")
        )
        yield indented(Text(prose.finding_facts(finding, analysis)), 3)
        if began := onset_sentence(finding):
            yield indented(Text(began), 3)
        if mixed and finding.application is not None:
            yield note(f"in {shown.application(analysis, finding.application)}", 3)
        if evidence := shown.evidence(finding):
            yield indented(evidence_table(finding.quoted, evidence), 1)
        if finding.detail:
            yield note(finding.detail, 3)
        yield indented(Text.assemble(("Fix: ", "bold"), cause.advice), 3)
        if gain := prose.after_fix(finding, analysis):
            yield indented(Text.assemble("Replayed with this fix: ", (gain, "bold green")), 3)
        if effect := effect_text(finding):
            yield note(effect, 3)
    if len(findings) < len(analysis.findings):
        yield note(f"… and {len(analysis.findings) - len(findings):,} smaller. --all shows them.", 3)
    if analysis.prompts.after_fixes:
        yield Text()
        yield note("--write-fixed OUT saves the fixed log.", 3)


def _ledger(analysis: Analysis) -> Section:
    tokens = analysis.prompt_tokens
    yield title("Where the tokens went")
    made = table(header=False)
    for justify in ("left", "right", "right", "left", "left"):
        made.add_column(justify=justify, no_wrap=True)
    rows = [("cached", analysis.cached_tokens, "green", "")]
    rows += [
        (r.name, r.tokens, _LEDGER_STYLES.get(r.key, "red"), r.meaning)
        for r in prose.ledger_rows(analysis.ledger, analysis)
    ]
    for name, number, style, meaning in rows:
        made.add_row(
            name, f"{number:,}", f"{number / tokens:.1%}", share_bar(number / tokens, 8, style), Text(meaning, "dim")
        )
    yield made
    if sentence := prose.preemption_sentence(analysis):
        yield indented(Text(sentence))


def _exposure(analysis: Analysis) -> Section:
    if sentence := prose.exposure_sentence(analysis):
        yield title("Timing side channel")
        yield indented(Text(sentence))


def _capacity(analysis: Analysis) -> Section:
    capacity = analysis.capacity
    if not capacity.ceiling:
        return
    yield title("Cache size", prose.capacity_sentence(analysis))
    points = capacity.curve
    if len({rate for _, rate in points}) < 2:
        return
    sizes = capacity.sizes
    labels = {sizes.unit: [short_number(size) for size, _ in points]}
    if sizes.unit != "MiB" and (most := sizes.bytes(points[-1][0])):
        unit, scale = ("GiB", 2**30) if most >= 2**30 else ("MiB", 2**20)
        amounts = ((sizes.bytes(size) or 0) / scale for size, _ in points)
        labels[unit] = [f"{amount:.{0 if amount >= 10 else 1 if amount >= 1 else 2}f}" for amount in amounts]
    width = max(5, *(len(label) + 1 for row in labels.values() for label in row))
    styles = ["bold yellow" if size == sizes.now else "green" for size, _ in points]
    highest = max(rate for _, rate in points)
    for row in reversed(range(_CURVE_HEIGHT)):
        line = Text(" " * 9, no_wrap=True)
        for (_, rate), style in zip(points, styles, strict=True):
            eighths = min(max(round(rate / highest * _CURVE_HEIGHT * 8) - 8 * row, 0), 8)
            line.append(" " + " ▁▂▃▄▅▆▇█"[eighths] * (width - 1), style)
        yield line
    yield Text("  rate   " + "".join(f"{rate:>{width}.0%}" for _, rate in points), no_wrap=True)
    for unit, texts in labels.items():
        yield Text(f"  {unit:<7}" + "".join(f"{label:>{width}}" for label in texts), "dim", no_wrap=True)
    if sizes.now:
        at = [size for size, _ in points].index(sizes.now)
        yield Text(f"{'↑ now':>{9 + width * (at + 1)}}", "yellow", no_wrap=True)


def _routers(analysis: Analysis) -> Section:
    if not analysis.routers:
        return
    yield title("Routers", f"over {analysis.deployment.replicas} replicas")
    made = table()
    made.add_column("router")
    for name in ("hit rate", "busiest replica"):
        made.add_column(name, justify="right")
    made.add_column()
    for router in analysis.routers:
        now = Text("← now" if router.name == analysis.deployment.router else "", "yellow")
        made.add_row(router.name, f"{router.hit_rate:.1%}", f"{router.busiest:.0%} of requests", now)
    yield made
