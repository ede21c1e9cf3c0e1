"""The bill, and the plan that lowers it as a waterfall. Without prices, the tokens computed stand in for money."""

import re
from collections.abc import Callable, Iterator

from rich.console import RenderableType
from rich.text import Text

from inspector.analysis.finding import Finding
from inspector.analysis.result import Analysis
from inspector.diagnosis.excerpt import Excerpt
from inspector.patching.differences import FieldEdit
from inspector.patching.records import provider_in
from inspector.patching.shown import ShownEdits, edits_shown
from inspector.report import prose
from inspector.report.parts import Bar, Quote, Section, Title, indented, note, table
from inspector.report.redactor import Redactor
from inspector.report.view import View
from inspector.runtime.wording import count, dollars

_BAR = 24
_MARKED = re.compile("(.*?)«(.*)»(.*)")


def bill(view: View) -> Section:
    """A page opens with this. In a terminal, it is a line of the headline."""
    analysis = view.analysis
    if view.terminal_width or not (sentence := prose.cost_sentence(analysis)):
        return
    after = f" → {dollars(cost)}" if (cost := analysis.cost_after_plan) is not None else ""
    what = "The input bill, now and after the plan" if after else "The input bill"
    yield Text.assemble((what, "dim"), (f"{dollars(analysis.sums.cost)}{after}", "bold"))
    yield Text(view.redactor.message(f"The input cost {sentence}"))
    yield from _waterfall(view)


def waterfall(view: View) -> Section:
    """A terminal has little room, and one step needs no picture."""
    steps = view.analysis.conclusion.steps
    if len(steps) > 1 if view.terminal_width else not prose.cost_sentence(view.analysis):
        yield from _waterfall(view)


def _waterfall(view: View) -> Section:
    analysis, found = view.analysis, view.analysis.conclusion
    if not (found.before_fixes and found.after_fixes):
        return
    is_money = analysis.cost_after_plan is not None
    left = analysis.sums.cost if is_money else found.before_fixes.computed
    written: Callable[[float], str] = dollars if is_money else "{:,.0f}".format
    # Each row has its name, its figure, the two ends of its bar, and its colour.
    rows = [("Now", written(left), 0.0, left, "yellow")]
    for number, step in enumerate(found.findings, 1):
        if step.delta:
            saved = (step.saved_cost if is_money else step.saved_tokens) or 0
            figure, style = f"{'−' if saved > 0 else '+'}{written(abs(saved))}", "green" if saved > 0 else "red"
            before, left = left, max(left - saved, 0)
            rows.append((f"{number}. {step.cause.title}", figure, min(before, left), max(before, left), style))
    rows.append(("After the plan", written(left), 0, left, "cyan"))
    if is_money:
        rows.append(
            ("With no cache", written(analysis.sums.cost_without_cache), 0, analysis.sums.cost_without_cache, "dim")
        )
    yield Title(
        "The plan", f"what each step saves {'' if is_money else 'of the tokens computed, '}after those before it"
    )
    made, most = table(header=False), max(end for *_, end, _ in rows) or 1
    made.add_column(no_wrap=True, max_width=max((view.terminal_width or 0) - _BAR - 20, 20))
    made.add_column(justify="right", no_wrap=True)
    made.add_column(no_wrap=True)
    for name, figure, start, end, style in rows:
        offset = min(round(_BAR * start / most), _BAR - 1)
        glyphs = Text(" " * offset + "█" * max(round(_BAR * end / most) - offset, 1), style)
        stretches = [(start, "#0000", ""), (max(end - start, most / 250), style, figure), (most - end, "#0000", "")]
        bar = Bar(glyphs, [(round(100 * size / most, 1), colour, label) for size, colour, label in stretches])
        made.add_row(Text(name, "" if name[0].isdigit() else "bold"), Text(figure, style), bar)
    yield made


def edits_of(finding: Finding, analysis: Analysis | None, redactor: Redactor) -> ShownEdits:
    """What its step changes in its example. A dashboard has no analysis, and so no record to take the paths from."""
    if not (finding.example and analysis):
        return ShownEdits([], 0)
    edits, more = edits_shown(analysis.log, *finding.example, provider_in(analysis.setup, finding.example.logged))
    if redactor.redact:
        edits = [FieldEdit(edit.path, edit.old and "…", edit.new and "…") for edit in edits]
    return ShownEdits(edits, more)


def before_and_after(finding: Finding, view: View) -> Iterator[RenderableType]:
    edits, more = edits_of(finding, view.analysis, view.redactor)
    if not (finding.example and edits):
        return
    made = table(header=False, expand=True)
    made.add_column(no_wrap=True)
    made.add_column(no_wrap=True)
    made.add_column(ratio=1, overflow="fold")
    for edit in edits:
        path = Text(edit.path, "cyan")
        for sign, value, style in (("−", edit.old, "red"), ("+", edit.new, "green")):
            if value is not None:
                parts = _MARKED.fullmatch(value)
                made.add_row(
                    path, Text(sign, style), Quote(Excerpt(*parts.groups()), style) if parts else Text(value, style)
                )
                path = Text()
    others = f", beside {count(more, 'other place')}" if more else ""
    yield note(f"What that changes in #{finding.example.logged.index}{others}:", 3)
    yield indented(made, 3)
