"""The report for a person: the answer first, then what it rests on. Each section is empty where its part is missing."""

from collections.abc import Callable, Iterator
from statistics import median

from rich.console import RenderableType
from rich.text import Text

from inspector.analysis.finding import Finding, effect_text
from inspector.analysis.first_token import HIT_DEFINITION
from inspector.diagnosis import ledger
from inspector.logs.envelopes.call import PassedOver
from inspector.report import charts, listings, plan, prose
from inspector.report.parts import Card, Section, Title, evidence_table, indented, note, share_bar, table
from inspector.report.verdict import is_healthy, verdict
from inspector.report.view import View
from inspector.runtime.wording import count, milliseconds, visible

_FINDINGS = 5
_METHOD_LINES = 9
_LEDGER_STYLES = {ledger.FIRST_SEEN: "blue", ledger.BLOCK_ROUNDING: "dim", ledger.ENTRY_ROUNDING: "dim"}


def _headline(view: View) -> Section:
    analysis = view.analysis
    rate, basis, counts = prose.headline(analysis)
    skipped = f", {analysis.num_skipped:,} skipped" if analysis.skipped else ""
    if failed := analysis.log.passed_over(PassedOver.FAILED):
        skipped += f", without {count(failed, PassedOver.FAILED)}"
    yield Text.assemble((rate, "bold"), (basis, "yellow"), f"  {counts}", (skipped, "yellow"))
    if since := analysis.log.since:
        earlier = f"{count(since.calls_by_file.total(), PassedOver.EARLIER)} and {count(since.files, 'older file')}"
        cold = "" if analysis.facts.why_unpredicted else " The replay starts with an empty cache."
        yield Text(f"Since {since}, without {earlier}.{cold}", "dim")
    yield Text(verdict(analysis), "green" if is_healthy(analysis) else "yellow")
    if view.terminal_width and (sentence := prose.cost_sentence(analysis)):
        yield Text.assemble(("Input cost ", "bold"), view.redactor.message(sentence))
    if sentence := prose.prefill_sentence(analysis):
        yield Text.assemble(("Prefill time ", "bold"), sentence)
    if analysis.step_range:
        step, half, twice = analysis.step_range
        yield Text(
            f"--step-ms is a guess: the rate is {half:.1%} at {step / 2:g} ms, and {twice:.1%} at {step * 2:g} ms."
        )
    if analysis.engine:
        times = {"hit": analysis.first_token_times(hit=True), "miss": analysis.first_token_times(hit=False)}
        medians = [f"{kind} {milliseconds(median(ms))} (of {len(ms):,})" for kind, ms in times.items() if ms]
        yield Text.assemble(("First token", "bold"), f"  median {', '.join(medians)}", (f"; {HIT_DEFINITION}", "dim"))
    # A terminal gets them on standard error.
    for warning in () if view.terminal_width else analysis.warnings:
        yield Text.assemble(("Warning: ", "yellow"), (visible(view.redactor.message(warning)), "dim"))


def _findings(view: View) -> Section:
    every = view.analysis.findings
    listed = every[: view.limit(_FINDINGS)]
    for number, finding in enumerate(listed, 1):
        if number > 1:
            yield Text()
        yield Card(list(_finding(number, finding, view)))
    if len(listed) < len(every):
        yield note(f"… and {len(every) - len(listed):,} smaller. --all shows them.", 3)
    if view.analysis.conclusion.after_rewriting:
        first = "; with --steps N, only the first N steps are made" if len(view.analysis.conclusion.steps) > 1 else ""
        yield Text()
        yield note(f"--write-fixed OUT saves the fixed log{first}.", 3)


def _finding(number: int, finding: Finding, view: View) -> Iterator[RenderableType]:
    analysis, cause = view.analysis, finding.cause
    yield Text.assemble((f"{number}. {cause.title}", "bold"), (f"  {cause.where}", "cyan"), (f"  {cause.name}", "dim"))
    share = finding.lost_tokens / analysis.sums.prompt_tokens
    requests = f"{count(len(finding.losses), 'request')}, such as {', '.join(f'#{at}' for at in finding.examples)}"
    lost = f"{finding.lost_tokens:,} tokens ({share:.1%}) in" if finding.lost_tokens else "In"
    hidden = ". It shows once other faults are fixed" if finding.is_hidden else ""
    yield indented(Text(f"{lost} {requests}{hidden}"), 3)
    if began := view.redactor.message(prose.onset_sentence(finding)):
        yield indented(Text(began), 3)
    if any(analysis.history.application_tokens) and finding.application is not None:
        yield note(f"in {view.redactor.application(analysis.history, finding.application)}", 3)
    if evidence := view.redactor.evidence(finding):
        yield indented(evidence_table(finding.quoted, evidence), 1)
    if finding.detail:
        yield note(finding.detail, 3)
    yield indented(Text.assemble(("Fix: ", "bold"), cause.advice), 3)
    yield from plan.before_and_after(finding, view)
    if gain := prose.after_fix(finding, analysis):
        made = "With" if finding.is_shortfall else "Replayed with"
        made += " this fix" if finding is analysis.conclusion.steps[0] else " this fix added"
        style = "bold green" if (finding.saved_cost or finding.saved_tokens or 0) > 0 else "bold yellow"
        yield indented(Text.assemble(f"{made}: ", (gain, style)), 3)
    if effect := effect_text(finding):
        yield note(effect, 3)


def _ledger(view: View) -> Section:
    history, sums = view.analysis.history, view.analysis.sums
    if not view.analysis.facts.unit:
        return
    yield Title("Where the tokens went", "as predicted" if view.analysis.is_compared else "")
    made = table(header=False)
    for justify in ("left", "right", "right", "left", "left"):
        made.add_column(justify=justify, no_wrap=True)
    made.add_row("cached", f"{sums.cached_tokens:,}", f"{sums.hit_rate:.1%}", share_bar(sums.hit_rate), "")
    if loaded := history.offload_tokens:
        share, meaning = loaded / sums.prompt_tokens, Text("the part of those that the GPU no longer had", "dim")
        made.add_row("  offloaded", f"{loaded:,}", f"{share:.1%}", share_bar(share, "cyan"), meaning)
    for reason, tokens in history.ledger.rows():
        bar = share_bar(share := tokens / sums.prompt_tokens, _LEDGER_STYLES.get(reason, "red"), reason.colour)
        made.add_row(reason.name, f"{tokens:,}", f"{share:.1%}", bar, Text(reason.meaning, "dim"))
    yield made
    if history.preemptions:
        again = history.totals.recomputed_tokens
        sentence = (
            f"Beyond these, {count(history.preemptions, 'preemption')} had {count(again, 'token')} "
            f"({again / sums.prompt_tokens:.1%}) computed a second time."
        )
        if not view.analysis.step_range:
            sentence += " That is an estimate from the logged times. The server's own count is in its metrics."
        yield indented(Text(sentence))


def _exposure(view: View) -> Section:
    if exposures := view.analysis.exposures:
        hit, source = exposures[0]
        yield Title("Timing side channel")
        sentence = (
            f"{count(len(exposures), 'request')} hit on another user's text beyond the common system prompt, "
            f"as #{hit} did on #{source}. In one unsalted cache, first-token time tells a user what another has sent. "
            "If they must not learn that, give each a cache_salt; --tenant-field user shows what it costs."
        )
        yield indented(Text(sentence))


def _remedies(view: View) -> Section:
    if not (ways := view.analysis.remedies):
        return
    yield Title("More room", f"each way by itself, as replayed{prose.unfixed(view.analysis)}")
    made = table("hit rate", expand=True)
    made.add_column("with", ratio=1)
    made.add_column("on the server", ratio=1, overflow="fold")
    for way in ways:
        made.add_row(
            f"{way.hit_rate:.1%}", Text(way.name + ("; an estimate" if way.is_estimate else "")), Text(way.flag, "cyan")
        )
    yield made


def _routers(view: View) -> Section:
    if not (routers := view.analysis.routers):
        return
    yield Title("Routers", f"over {view.analysis.facts.replicas} replicas")
    made = table()
    made.add_column("router")
    for name in ("hit rate", "busiest replica"):
        made.add_column(name, justify="right")
    made.add_column()
    for router in routers:
        now = Text("← now" if router.is_in_use else "", "yellow")
        made.add_row(router.name, f"{router.hit_rate:.1%}", f"{router.busiest:.0%} of requests", now)
    yield made


def _method(view: View) -> Section:
    lines = list(map(view.redactor.message, prose.method(view.analysis)))
    listed = lines[: view.limit(_METHOD_LINES + 1)]
    yield from (Text(line, "dim") for line in listed)
    if len(listed) < len(lines):
        yield Text(f"… and {count(len(lines) - len(listed), 'more file')}.", "dim")


SECTIONS: tuple[Callable[[View], Section], ...] = (
    plan.bill,
    _headline,
    plan.waterfall,
    _findings,
    listings.drops,
    charts.timeline,
    listings.groups,
    _ledger,
    _exposure,
    listings.against_server,
    charts.capacity,
    _remedies,
    _routers,
    listings.tenants,
    listings.shared_prefixes,
    listings.requests,
    listings.leading_misses,
    listings.skipped,
    _method,
)


def sections(view: View) -> Iterator[Section]:
    return (section(view) for section in SECTIONS)
