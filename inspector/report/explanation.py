"""One request: its cause, where it parts from its nearest earlier one, and its blocks."""

from collections.abc import Collection, Iterator

from rich.text import Text

from engine.cache.keys import blocks_for, matchable_blocks
from inspector.analysis.finding import Finding
from inspector.analysis.sums import Sums
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.parting import Parting
from inspector.predict.hosted.blocks import blocks_as_sent
from inspector.report import prose
from inspector.report.parts import Section, Title, evidence_table, indented, note, table
from inspector.report.view import View
from inspector.runtime.wording import count, dollars, visible

# Blocks shown at each end of the prompt, and on each side of the break; and the same for a hosted cache's larger ones.
_AROUND, _AROUND_CONTENT = 4, 2
_AROUND_PARTING = 24
_QUOTED_IDS, _QUOTED_CHARS = 200, 100


def explanation(view: View, report: MissReport) -> list[Section]:
    if not (report.prompt.num_tokens and view.analysis.facts.unit):
        return [_as_reported(view, report)]
    blocks = _content_blocks if report.call else _blocks
    return [section(view, report) for section in (_headline, _causes, _parting, blocks)]


def _replica(view: View, report: MissReport) -> str:
    return str(report.replica) if view.redactor.redact else visible(view.analysis.facts.replica_name(report.replica))


def _title(view: View, report: MissReport) -> Title:
    request = report.request
    facts = [f"line {request.place.line:,} of {visible(request.place.file)}"]
    if request.salt:
        facts.append(view.redactor.tenant(request.salt))
    if view.analysis.facts.replicas > 1:
        facts.append(f"replica {_replica(view, report)}")
    return Title(f"Request {report.index}", " · ".join(facts))


def _as_reported(view: View, report: MissReport) -> Section:
    call = report.request
    yield _title(view, report)
    if tokens := call.reported_prompt_tokens:
        yield Text(f"The server reported {prose.figure(report.reported)} of {count(tokens, 'token')} cached.")
    if drop := view.analysis.conclusion.drops_by_index.get(call.index):
        before = drop.previous
        had = f"had {prose.figure(before.reported_cached_tokens)} of {prose.figure(before.reported_prompt_tokens)}"
        between = f"Between them the log shows {view.redactor.message(prose.signs_text(drop))}." if drop.signs else ""
        yield Text(f"#{before.index}, the call before it, {had} cached. {between}")
        if drop.cause:
            cost = "" if drop.lost_cost is None else f" and {dollars(drop.lost_cost)}"
            source = ", by the provider's own diagnosis" if drop.is_diagnosed else ""
            yield Title(f"Cause: {drop.cause.title}", f"it cost {count(drop.lost_tokens, 'token')}{cost}{source}")
    for finding in (finding for finding in view.analysis.findings if call.index in finding.losses):
        if finding.is_shortfall:
            yield _shortfall(finding, report)
        yield indented(Text.assemble(("Fix: ", "bold"), finding.cause.advice))
    yield from (note(caveat.text, 0) for caveat in call.caveats if caveat.partial or not caveat.estimate)


def _shortfall(finding: Finding, report: MissReport) -> Title:
    cached, lost = count(report.reported or 0, "cached token"), finding.losses[report.index]
    return Title(f"Cause: {finding.cause.title}", f"the server reported {cached}, {lost:,} fewer than it could have")


def _headline(view: View, report: MissReport) -> Section:
    yield _title(view, report)
    if report.call:
        flag = f" {report.counts.written:,} were written." if report.counts.written else ""
    else:
        flag = " Its leading block missed." if report.leading_miss else " An early break." if report.early_break else ""
    yield Text.assemble(f"{report.cached_tokens:,} of {count(report.prompt_tokens, 'token')} hit.", (flag, "red"))
    made = table("", header=False)
    for reason, tokens in report.ledger.rows():
        made.add_row(f"{tokens:,}", reason.name, Text(reason.meaning, "dim"))
    yield made


def _causes(view: View, report: MissReport) -> Section:
    analysis, diagnosis, facts = view.analysis, report.diagnosis, view.analysis.facts
    by = "" if report.evicted_by is None else f" by #{report.evicted_by}"
    nearest = f"#{diagnosis.nearest.index}" if diagnosis.nearest else "another request"
    asides = {
        "eviction": f"{facts.unit} {report.cached_tokens // facts.block_size} was evicted{by}",
        "slot_overwritten": f"its prefix was in a slot, and was overwritten{by}",
        "routing": f"its prefix had gone to another replica than {_replica(view, report)}",
        "isolation": f"{nearest} had this prefix, for another tenant",
    }
    for cause, _ in report.cache_losses:
        yield Title(f"Cause: {cause.name}", asides.get(cause.kind, cause.title.lower()))
    if report.preemptions:
        again = f"{count(report.recomputed_tokens, 'token')} were computed a second time"
        yield Title(f"Preempted {count(report.preemptions, 'time')}", again)
    for cause, _ in diagnosis.losses:
        if cause.finding_key(diagnosis.application) in analysis.conclusion.confirmed:
            yield Text.assemble((f"Cause: {cause.title}", "bold"), (f"  {cause.where}", "cyan"))
        else:
            yield Title(f"A scattered repeat: {cause.title}", "not a finding, as little would be won back")
        if not view.redactor.redact and diagnosis.relative:
            yield evidence_table((diagnosis.relative.index, report.index), cause.evidence)
    findings = [finding for finding in analysis.findings if report.index in finding.losses]
    for finding in findings:
        if finding.is_shortfall:
            yield _shortfall(finding, report)
        replayed = f" Replayed over the log: {gain}." if (gain := prose.after_fix(finding, analysis)) else ""
        yield indented(Text.assemble(("Fix: ", "bold"), finding.cause.advice, (replayed, "green")))
    if any(finding.is_shortfall for finding in findings):
        return
    (alone := Sums()).add_report(report)
    if alone.disagrees:
        reported = count(alone.reported_cached_tokens, "cached token")
        yield Title("The server differs", f"it reported {reported}, and the prediction does not show why")
    elif not (report.cache_losses or diagnosis.losses or report.preemptions):
        cold = "It is the first of its kind." if report.leading_miss else "Its match ends where its own text begins."
        yield Title("Nothing to fix", cold)


def _parting(view: View, report: MissReport) -> Section:
    earlier, facts = report.diagnosis.earlier, view.analysis.facts
    if earlier is None:
        yield Title("No earlier request begins as this one does")
        return
    parting = Parting.of(earlier, report.prompt)
    if parting.relation:
        yield Title(f"It {parting.relation} #{earlier.index}", f"they share {count(parting.at, 'token')}")
        return
    where = {"entry": "by our tokenizer", "block": f"in block {parting.at // facts.block_size}"}.get(
        facts.unit or "", ""
    )
    yield Title(f"It parts from #{earlier.index} at token {parting.at:,}", where)
    if not view.redactor.redact:
        yield evidence_table((earlier.index, report.index), parting.evidence(view.redactor.encoder, _AROUND_PARTING))


def _with_gaps(total: int, near: Collection[int], everything: bool) -> Iterator[tuple[int, int]]:
    """The places to list, each with how many before it are left out."""
    listed = [at for at in range(total) if everything or at in near]
    return ((at, at - previous - 1) for previous, at in zip([-1, *listed], listed, strict=False))


def _blocks(view: View, report: MissReport) -> Section:
    size, unit, tokens = view.analysis.facts.block_size, view.analysis.facts.unit or "", report.prompt_tokens
    total, matched, keys = blocks_for(tokens, size), report.cached_tokens // size, report.prompt.chain(size).keys
    yield Title(f"{unit.title()}s")
    made = table(unit, expand=True)
    made.add_column("key", style="dim", no_wrap=True)
    made.add_column("", no_wrap=True)
    made.add_column("" if view.redactor.redact else "text", ratio=1, overflow="fold")
    near = {at for middle in (0, matched, total) for at in range(middle - _AROUND, middle + _AROUND)}
    listed = list(_with_gaps(total, near, view.everything or total <= 6 * _AROUND))
    for at, gap in listed:
        if gap:
            made.add_row("⋮", "", "", Text(f"{count(gap, f'more {unit}')} like the one above", "dim"))
        if at < matched:
            state = Text("█ hit", "green")
        elif at >= len(keys):
            state = Text("░ partial", "dim")
        else:
            state = Text("▒ computed" if at < matchable_blocks(tokens, size) else "▒ has last token", "yellow")
        text = view.redactor.text(report.prompt, at * size, at * size + min(size, report.prompt.tokens_in(_QUOTED_IDS)))
        made.add_row(str(at), keys[at].hex()[:8] if at < len(keys) else "", state, Text(text))
    yield made
    if len(listed) < total:
        yield note(f"--all lists every {unit}.")


def _content_blocks(view: View, report: MissReport) -> Section:
    call = report.call
    assert call
    blocks, breakpoints = blocks_as_sent(report.request), dict(call.breakpoints)
    yield Title("Blocks", "in the provider's order; sizes are estimates")
    made = table("block", "tokens", expand=True)
    for name in ("", "", "mark"):
        made.add_column(name, no_wrap=True)
    made.add_column("" if view.redactor.redact else "text", ratio=1, no_wrap=True)
    middles = (0, call.last_read, *breakpoints, len(blocks) - 1)
    near = {at + step for at in middles for step in range(-_AROUND_CONTENT, _AROUND_CONTENT + 1)}
    listed = list(_with_gaps(len(blocks), near, view.everything))
    for at, gap in listed:
        if gap:
            made.add_row("⋮", "", "", Text(count(gap, "more block"), "dim"))
        state = {"read": Text("█ read", "green"), "written": Text("▒ written", "yellow")}.get(call.state_of(at))
        mark = Text(f"◆ {breakpoints[at] or ''}".strip() if at in breakpoints else "", "cyan")
        size = round(len(report.prompt.parts[at]) * report.prompt_tokens / report.prompt.num_tokens)
        text = Text("" if view.redactor.redact else visible(blocks[at].text[:_QUOTED_CHARS]))
        where = Text(visible(blocks[at].where)[:24])
        made.add_row(str(at), f"{size:,}", state or Text("░ plain", "dim"), where, mark, text)
    yield made
    if len(listed) < len(blocks):
        yield note("--all lists every block.")
