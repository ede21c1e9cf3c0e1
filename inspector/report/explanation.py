"""One request: its cause, where it parts from its nearest earlier one, and its blocks."""

from rich.console import Console
from rich.text import Text

from engine.cache.keys import blocks_for, matchable_blocks
from inspector.analysis.result import Analysis, Outcome
from inspector.diagnosis.document import slots
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.nearest import shared_tokens
from inspector.prompts.encoder import ROUGHLY
from inspector.report import prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, evidence_table, indented, note, print_sections, table, title
from inspector.wording import count, visible

# Blocks shown at each end of the prompt, and on each side of the break.
_AROUND = 4
_WINDOW_TOKENS = 24
_QUOTED_TOKENS = 200


def print_explanation(
    console: Console, analysis: Analysis, outcome: Outcome, shown: Disclosure, everything: bool
) -> None:
    sections = (
        _headline(analysis, outcome, shown),
        _causes(analysis, outcome, shown),
        _parting(analysis, outcome, shown),
        _blocks(analysis, outcome, shown, everything),
    )
    print_sections(console, sections)


def _headline(analysis: Analysis, outcome: Outcome, shown: Disclosure) -> Section:
    request = outcome.prompt.request
    facts = [visible(str(request.place))]
    facts += [shown.tenant(request.salt)] if request.salt else []
    facts += [f"replica {outcome.replica}"] if analysis.cache.replicas > 1 else []
    yield title(f"Request {outcome.index}", " · ".join(facts))
    flag = " Its leading block missed." if outcome.leading_miss else " An early break." if outcome.early_break else ""
    yield Text.assemble(f"{outcome.cached_tokens:,} of {count(outcome.prompt_tokens, 'token')} hit.", (flag, "red"))
    made = table("", header=False)
    for row in prose.ledger_rows(outcome.ledger):
        made.add_row(f"{row.tokens:,}", row.name, Text(row.meaning, "dim"))
    yield made


def _causes(analysis: Analysis, outcome: Outcome, shown: Disclosure) -> Section:
    ledger, diagnosis = outcome.ledger, outcome.diagnosis
    findings = [finding for finding in analysis.findings if outcome.index in finding.losses]
    if ledger.evicted:
        by = "" if outcome.evicted_by is None else f" by #{outcome.evicted_by}"
        yield title("Cause: eviction", f"block {outcome.cached_tokens // analysis.cache.block_size} was pushed out{by}")
    if ledger.other_replica:
        yield title("Cause: routing", f"its prefix had gone to another replica than {outcome.replica}")
    if ledger.isolated:
        yield title("Cause: isolation", f"#{diagnosis.nearest} had this prefix, for another tenant")
    for cause, _ in diagnosis.causes:
        if any(finding.cause.evidence for finding in findings):
            yield Text.assemble((f"Cause: {cause.title}", "bold"), (f"  {cause.where}", "cyan"))
        else:
            yield title(f"A scattered repeat: {cause.title}", "not a finding, as little would be won back")
        if not shown.redact and diagnosis.relative is not None:
            yield evidence_table((diagnosis.relative, outcome.index), cause.evidence)
    for finding in findings:
        gain = prose.after_fix(finding, analysis)
        replayed = (f" Replayed over the log: {gain}." if gain else "", "green")
        yield indented(Text.assemble(("Fix: ", "bold"), finding.cause.advice, replayed))
    if not (findings or outcome.cause or diagnosis.causes):
        cold = "It is the first of its kind." if outcome.leading_miss else "Its match ends where its own text begins."
        yield title("Nothing to fix", cold)


def _parting(analysis: Analysis, outcome: Outcome, shown: Disclosure) -> Section:
    diagnosis, prompt = outcome.diagnosis, outcome.prompt
    index = diagnosis.nearest if diagnosis.relative is None else diagnosis.relative
    if index is None:
        yield title("No earlier request begins as this one does")
        return
    earlier = analysis.outcomes[index].prompt
    at = shared_tokens(earlier.ids, prompt.ids) * prompt.tokens_per_id
    if at >= min(earlier.num_tokens, prompt.num_tokens):
        how = "continues" if prompt.num_tokens > at else "repeats" if earlier.num_tokens == at else "is the start of"
        yield title(f"It {how} #{index}", f"they share {count(at, 'token')}")
        return
    yield title(f"It parts from #{index} at token {at:,}", f"in block {at // analysis.cache.block_size}")
    if not shown.redact:
        step = _WINDOW_TOKENS * prompt.tokens_per_id
        quotes = [shown.quote(side, max(at - step, 0), at + step) for side in (earlier, prompt)]
        if quotes[0].startswith(ROUGHLY):
            # Without its tokenizer a token's place in the text is a guess, and the texts themselves are at hand.
            quotes = ["".join(slot.text for slot in slots(side.request.prompt)) for side in (earlier, prompt)]
        yield evidence_table((index, outcome.index), excerpts(*quotes))


def _blocks(analysis: Analysis, outcome: Outcome, shown: Disclosure, everything: bool) -> Section:
    size, tokens = analysis.cache.block_size, outcome.prompt_tokens
    total, matched, keys = blocks_for(tokens, size), outcome.cached_tokens // size, outcome.prompt.chain(size).keys
    yield title("Blocks")
    made = table("block", expand=True)
    made.add_column("key", style="dim", no_wrap=True)
    made.add_column("", no_wrap=True)
    made.add_column("" if shown.redact else "text", ratio=1, overflow="fold")
    near = {at for middle in (0, matched, total) for at in range(middle - _AROUND, middle + _AROUND)}
    listed = [at for at in range(total) if everything or at in near or total <= 6 * _AROUND]
    for previous, at in zip([-1, *listed], listed, strict=False):
        if at > previous + 1:
            made.add_row("⋮", "", "", Text(f"{count(at - previous - 1, 'more block')} like the one above", "dim"))
        if at < matched:
            state = Text("█ hit", "green")
        elif at >= len(keys):
            state = Text("░ partial", "dim")
        else:
            state = Text("▒ computed" if at < matchable_blocks(tokens, size) else "▒ has last token", "yellow")
        end = at * size + min(size, _QUOTED_TOKENS * outcome.prompt.tokens_per_id)
        made.add_row(
            str(at),
            keys[at].hex()[:8] if at < len(keys) else "",
            state,
            Text(shown.text(outcome.prompt, at * size, end)),
        )
    yield made
    if len(listed) < total:
        yield note("--all lists every block.")
