"""A finding: its evidence, its fix, and what the fix is worth."""

from collections.abc import Iterator

from rich.text import Text

from inspector.analysis.finding import Finding, effect_text, replay_text
from inspector.runtime.wording import count, dollars, visible
from inspector.tui.facts.layout import Fact, difference
from inspector.tui.palette import Palette
from inspector.view.findings import Ranking


def finding_facts(finding: Finding, ranking: Ranking, palette: Palette) -> Iterator[Fact]:
    examples = ", ".join(f"#{number}" for number in finding.examples)
    where = f"In {visible(finding.cause.where)}: " if finding.cause.evidence else ""
    lost = f"{finding.lost_tokens:,} tokens in {count(len(finding.losses), 'prompt')}, such as {examples}"
    began = f" It began at #{finding.onset.request.index}." if finding.onset else ""
    if finding.lost_cost is not None:
        began += f" It has cost {dollars(finding.lost_cost)}."
    yield Fact(Text(f"{where}{lost}.{began} {finding.detail}".strip(), palette.muted))
    yield from difference(finding.quoted, finding.cause.evidence, palette)
    if gain := replay_text(finding):
        yield Fact(Text(finding.cause.advice), Text("Fix: ", "bold"))
        yield Fact(
            Text.assemble(
                "All prompts, replayed with this fix and those before it: ", (f"{gain} hit rate", palette.hit)
            )
        )
    else:
        is_minor = any(finding is one for one in ranking.minor)
        yield Fact(Text(finding.cause.advice), Text("If it grows: " if is_minor else "Fix: ", "bold"))
    if effect := effect_text(finding):
        yield Fact(Text(effect, palette.muted))
