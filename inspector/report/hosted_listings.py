"""A hosted cache's calls and blocks, in a terminal."""

import heapq

from rich.text import Text

from inspector.analysis.result import Analysis
from inspector.diagnosis.miss_report import MissReport
from inspector.report import prose
from inspector.report.disclosure import Disclosure
from inspector.report.layout import Section, note, table, title
from inspector.runtime.wording import count, visible

_WHOLE_LOG, _ROWS = 24, 5
_BAR_WIDTH = 20
# Blocks shown at each end of the prompt, and around each mark and the end of the read.
_AROUND = 2
_QUOTED = 100


def calls(analysis: Analysis, everything: bool) -> Section:
    listed = list(analysis.reports.values())
    is_cut = len(listed) > _WHOLE_LOG and not everything
    yield title("Calls", f"the {_ROWS} of {len(listed):,} with the most uncached tokens" * is_cut)
    listed = heapq.nlargest(_ROWS, listed, key=lambda one: one.prompt_tokens - one.cached_tokens) if is_cut else listed
    made = table("#", "tokens", "read", "written")
    for name in ("", "cause"):
        made.add_column(name, no_wrap=True)
    for report in listed:
        counts = report.counts
        read, paid = (round(_BAR_WIDTH * n / counts.prompt) for n in (counts.read, counts.read + counts.written))
        bar = Text.assemble(("█" * read, "green"), ("▒" * (paid - read), "yellow"), ("░" * (_BAR_WIDTH - paid), "dim"))
        numbers = (f"{number:,}" for number in (counts.prompt, counts.read, counts.written))
        made.add_row(str(report.index), *numbers, bar, prose.why(report, analysis))
    yield made
    yield note("█ read  ▒ written  ░ computed at the plain price")


def blocks(analysis: Analysis, report: MissReport, shown: Disclosure, everything: bool) -> Section:
    assert analysis.hosted
    call, last_read = analysis.hosted.calls[report.index], analysis.hosted.served[report.index].last_read
    last_written = max(call.marks, default=-1) if report.counts.written else -1
    yield title("Blocks", "in the provider's order; sizes are estimates")
    made = table("block", "tokens", expand=True)
    for name in ("", "", "mark"):
        made.add_column(name, no_wrap=True)
    made.add_column("" if shown.redact else "text", ratio=1, no_wrap=True)
    near = {
        at + step for at in (0, last_read, *call.marks, len(call.blocks) - 1) for step in range(-_AROUND, _AROUND + 1)
    }
    listed = [at for at in range(len(call.blocks)) if everything or at in near]
    for previous, at in zip([-1, *listed], listed, strict=False):
        if at > previous + 1:
            made.add_row("⋮", "", "", Text(count(at - previous - 1, "more block"), "dim"))
        state = (
            ("█ read", "green")
            if at <= last_read
            else ("▒ written", "yellow")
            if at <= last_written
            else ("░ plain", "dim")
        )
        mark = "" if at not in call.marks else f"◆ {call.rules.long_ttl}" if call.marks[at] else "◆"
        size = round(len(call.prompt.parts[at]) * report.prompt_tokens / call.prompt.num_tokens)
        block, text = call.blocks[at], "" if shown.redact else visible(call.blocks[at].text[:_QUOTED])
        made.add_row(
            str(at), f"{size:,}", Text(*state), Text(visible(block.where)[:24]), Text(mark, "cyan"), Text(text)
        )
    yield made
    if len(listed) < len(call.blocks):
        yield note("--all lists every block.")
