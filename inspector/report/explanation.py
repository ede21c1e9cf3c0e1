"""One request: its cause, where it parts from its nearest earlier one, and its blocks."""

from rich.console import Console
from rich.text import Text

from engine.cache.keys import blocks_for, matchable_blocks
from inspector.analysis.reported import compare_with_server
from inspector.analysis.result import Analysis
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.parting import Parting
from inspector.report import hosted_listings, prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, evidence_table, indented, note, print_sections, table, title
from inspector.runtime.wording import count, visible

# Blocks shown at each end of the prompt, and on each side of the break.
_AROUND = 4
_AROUND_PARTING = 24
_QUOTED_IDS = 200


def print_explanation(
    console: Console, analysis: Analysis, report: MissReport, shown: Disclosure, everything: bool
) -> None:
    sections = (
        _headline(analysis, report, shown),
        _causes(analysis, report, shown),
        _parting(analysis, report, shown),
        (hosted_listings.blocks if analysis.hosted else _blocks)(analysis, report, shown, everything),
    )
    print_sections(console, sections)


def _headline(analysis: Analysis, report: MissReport, shown: Disclosure) -> Section:
    request = report.prompt.request
    facts = [f"line {request.place.line:,} of {visible(request.place.file)}"]
    facts += [shown.tenant(request.salt)] if request.salt else []
    facts += [f"replica {report.replica}"] if analysis.deployment.replicas > 1 else []
    yield title(f"Request {report.index}", " · ".join(facts))
    flag = " Its leading block missed." if report.leading_miss else " An early break." if report.early_break else ""
    flag = f" {report.counts.written:,} were written." * bool(report.counts.written) if analysis.hosted else flag
    yield Text.assemble(f"{report.cached_tokens:,} of {count(report.prompt_tokens, 'token')} hit.", (flag, "red"))
    made = table("", header=False)
    for row in prose.ledger_rows(report.ledger, analysis):
        made.add_row(f"{row.tokens:,}", row.name, Text(row.meaning, "dim"))
    yield made


def _causes(analysis: Analysis, report: MissReport, shown: Disclosure) -> Section:
    diagnosis = report.diagnosis
    findings = [finding for finding in analysis.findings if report.index in finding.losses]
    by = "" if report.evicted_by is None else f" by #{report.evicted_by}"
    nearest = f"#{diagnosis.nearest.index}" if diagnosis.nearest else "another request"
    asides = {
        "eviction": f"{_unit(analysis)} {report.cached_tokens // analysis.cache.block_size} was evicted{by}",
        "slot_overwritten": f"its prefix was in a slot, and was overwritten{by}",
        "routing": f"its prefix had gone to another replica than {report.replica}",
        "isolation": f"{nearest} had this prefix, for another tenant",
    }
    for cause, _ in report.cache_losses:
        yield title(f"Cause: {cause.name}", asides.get(cause.kind, cause.title.lower()))
    if report.preemptions:
        again = f"{count(report.recomputed_tokens, 'token')} were computed a second time"
        yield title(f"Preempted {count(report.preemptions, 'time')}", again)
    for cause, _ in diagnosis.losses:
        if cause.finding_key(diagnosis.application) in analysis.confirmed:
            yield Text.assemble((f"Cause: {cause.title}", "bold"), (f"  {cause.where}", "cyan"))
        else:
            yield title(f"A scattered repeat: {cause.title}", "not a finding, as little would be won back")
        if not shown.redact and diagnosis.relative:
            yield evidence_table((diagnosis.relative.index, report.index), cause.evidence)
    for finding in findings:
        gain = prose.after_fix(finding, analysis)
        replayed = (f" Replayed over the log: {gain}." if gain else "", "green")
        yield indented(Text.assemble(("Fix: ", "bold"), finding.cause.advice, replayed))
    if (against := compare_with_server([report])) and not against.agrees:
        reported = f"it reported {count(against.reported_tokens, 'cached token')}, and the prediction does not show why"
        yield title("The server differs", reported)
    elif not (report.cache_losses or diagnosis.losses or report.preemptions):
        cold = "It is the first of its kind." if report.leading_miss else "Its match ends where its own text begins."
        yield title("Nothing to fix", cold)


def _parting(analysis: Analysis, report: MissReport, shown: Disclosure) -> Section:
    prompt, earlier = report.prompt, report.diagnosis.earlier
    if earlier is None:
        yield title("No earlier request begins as this one does")
        return
    parting = Parting.of(earlier, prompt)
    if parting.relation:
        yield title(f"It {parting.relation} #{earlier.index}", f"they share {count(parting.at, 'token')}")
        return
    where = (
        "by our tokenizer"
        if analysis.hosted
        else ""
        if analysis.cache.slots
        else f"in block {parting.at // analysis.cache.block_size}"
    )
    yield title(f"It parts from #{earlier.index} at token {parting.at:,}", where)
    if not shown.redact:
        yield evidence_table((earlier.index, report.index), parting.evidence(shown.encoder, _AROUND_PARTING))


def _blocks(analysis: Analysis, report: MissReport, shown: Disclosure, everything: bool) -> Section:
    size, tokens = analysis.cache.block_size, report.prompt_tokens
    total, matched, keys = blocks_for(tokens, size), report.cached_tokens // size, report.prompt.chain(size).keys
    unit = _unit(analysis)
    yield title(f"{unit.title()}s")
    made = table(unit, expand=True)
    made.add_column("key", style="dim", no_wrap=True)
    made.add_column("", no_wrap=True)
    made.add_column("" if shown.redact else "text", ratio=1, overflow="fold")
    near = {at for middle in (0, matched, total) for at in range(middle - _AROUND, middle + _AROUND)}
    listed = [at for at in range(total) if everything or at in near or total <= 6 * _AROUND]
    for previous, at in zip([-1, *listed], listed, strict=False):
        if at > previous + 1:
            made.add_row("⋮", "", "", Text(f"{count(at - previous - 1, f'more {unit}')} like the one above", "dim"))
        if at < matched:
            state = Text("█ hit", "green")
        elif at >= len(keys):
            state = Text("░ partial", "dim")
        else:
            state = Text("▒ computed" if at < matchable_blocks(tokens, size) else "▒ has last token", "yellow")
        end = at * size + min(size, report.prompt.tokens_in(_QUOTED_IDS))
        made.add_row(
            str(at),
            keys[at].hex()[:8] if at < len(keys) else "",
            state,
            Text(shown.text(report.prompt, at * size, end)),
        )
    yield made
    if len(listed) < total:
        yield note(f"--all lists every {unit}.")


def _unit(analysis: Analysis) -> str:
    return "token" if analysis.cache.slots else "block"
