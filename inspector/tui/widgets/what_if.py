"""What if: the changes that can be tried, and the same traffic before and after them."""

from collections.abc import Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import clamp

from inspector.analysis.finding import Finding
from inspector.predict.blocks.deployment import Deployment
from inspector.prompts.prices import Counts
from inspector.runtime.wording import count, dollars
from inspector.tui.bars import share_bar
from inspector.tui.widgets.panel import ListPanel, Panel
from inspector.view.what_if import WhatIf

# The rows for the pool's size and the cache's kind come before those of the fixes.
_SIZE, _KIND, _SETTINGS = 0, 1, 2


class Changes(ListPanel):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,space,right,l,plus,equals_sign", "change(1)"),
        Binding("left,h,minus", "change(-1)"),
    ]

    fixes: Sequence[Finding] = ()
    at = 0

    def measure(self) -> int:
        ranking = self.state.ranking
        self.fixes = [finding for finding in ranking.findings if finding.fixes or finding.deployment]
        rows = _SETTINGS + len(self.fixes) if ranking.reports else 0
        self.at = min(self.at, max(rows - 1, 0))
        self.fit(min(max(rows, 2), max(self.screen.size.height // 4, 4)))
        self.label("What if", "a simulation: the real cache is not changed")
        return rows

    def cursor(self) -> int | None:
        return self.at

    def choose(self, row: int) -> None:
        self.at = row
        self.sync()

    def action_change(self, by: int) -> None:
        trial, now = self.state.trial, self.state.tasks.ranking.result.deployment
        if now is None or not self.num_rows:
            return
        if self.at == _SIZE:
            trial.resize(now, by)
        elif self.at == _KIND:
            trial.next_kind(now, by)
        else:
            trial.toggle(self.fixes[self.at - _SETTINGS])
        self.state.changed()

    def on_click(self, event: events.Click) -> None:
        if at := self.row_at(event):
            self.at = at[0]
            self.action_change(1)

    def placeholder(self) -> Text:
        return Text(
            "Comparing the prompts…" if self.state.tasks.ranking.busy else "No prompts yet.", self.palette.muted
        )

    def row(self, index: int) -> Text:
        palette, trial, now = self.palette, self.state.trial, self.state.tasks.ranking.result.deployment
        assert now is not None
        text = Text.assemble(
            ("▸" if index == self.at else " ", palette.cached), style=palette.cursor if index == self.at else ""
        )
        if index >= _SETTINGS:
            finding = self.fixes[index - _SETTINGS]
            number = next(at for at, one in enumerate(self.state.ranking.findings, 1) if one is finding)
            text.append("[x] " if trial.has(finding) else "[ ] ", palette.accent).append(
                f"fix finding {number}, {finding.cause.name}"
            )
            return text.append(f": {finding.cause.advice}", palette.muted)
        name, words = ("pool size", _size) if index == _SIZE else ("cache kind", _kind)
        own, was = words(trial.deployment or now), words(now)
        text.append(f"{name:<11}").append(f"← {own} →", palette.accent + Style(bold=own != was))
        return text.append("  as it is now" if own == was else f"  now {was}", palette.muted)


def _size(deployment: Deployment) -> str:
    cache = deployment.cache
    return "unlimited" if cache.num_blocks is None else count(cache.num_blocks, "token" if cache.slots else "block")


def _kind(deployment: Deployment) -> str:
    cache = deployment.cache
    return f"{cache.kind.name} ({count(cache.slots.count, 'slot') if cache.slots else cache.kind.release})"


class BeforeAfter(Panel):
    """Its totals, then a row for each prompt."""

    heading: Sequence[Text] = ()
    requests: Sequence[int] = ()
    result: WhatIf | None = None

    def measure(self) -> int:
        state, task = self.state, self.state.tasks.what_if
        self.result = task.result if isinstance(task.result, WhatIf) else None
        whose = f" in {state.scope.title}" if state.scope else ""
        self.label(
            f"Before and after{whose}: the prompts that change come first" + "…" * task.busy, "█ cached ▒ computed"
        )
        if self.result is None:
            return 0
        before, after = self.result.before.counts, self.result.after.counts
        self.requests = sorted(
            (request for request in before if not state.scope or request in state.scope.prompts),
            key=lambda request: request in after and after[request].read == before[request].read,
        )
        if not self.requests:
            return 0
        self.heading = self._totals(self.result)
        return len(self.heading) + len(self.requests)

    def _totals(self, result: WhatIf) -> list[Text]:
        palette, view, scope = self.palette, self.state.view, self.state.scope
        before, after = result.before.totals(self.requests), result.after.totals(self.requests)
        saved = before.computed - after.computed
        change = f"{abs(saved):,} {'fewer' if saved > 0 else 'more'}" if saved else "no change"
        rows = [
            ("hit rate", f"{before.hit_rate:.1%}", f"{after.hit_rate:.1%}", ""),
            ("tokens computed", f"{before.computed:,}", f"{after.computed:,}", change),
            *[("cost", dollars(before.cost), dollars(after.cost), "")] * bool(before.cost),
        ]
        style = (palette.hit if saved > 0 else palette.miss if saved else palette.base) + Style(bold=True)
        lines = [
            Text.assemble(f" {name:<16}{old:>11} → ", (f"{new:<10} {note}", style)) for name, old, new, note in rows
        ]
        if left_out := self.state.num_refused:
            lines.append(Text(f" Both leave out {count(left_out, 'prompt')} that the real pool refused.", palette.miss))
        if refused := sum(request not in result.after.counts for request in self.requests):
            lines.append(
                Text(f" {count(refused, 'prompt')} would not fit in this pool, and so would hit nothing.", palette.miss)
            )
        if not scope and view.prompt_tokens and abs(view.cached_tokens / view.prompt_tokens - before.hit_rate) >= 0.005:
            lines.append(
                Text(
                    f" Both are replays. The real run hit {view.cached_tokens / view.prompt_tokens:.1%}.", palette.muted
                )
            )
        return [*lines, Text(f" {'prompt':>7}  {'before':<{self._bar + 8}}after", palette.muted)]

    @property
    def _bar(self) -> int:
        return clamp((self.line_width - 38) // 2, 4, 40)

    def placeholder(self) -> Text:
        problem = self.state.tasks.what_if.result
        return Text(problem if isinstance(problem, str) else "The replay shows here.", self.palette.muted)

    def row(self, index: int) -> Text:
        if index < len(self.heading):
            return self.heading[index]
        assert self.result is not None
        request = self.requests[index - len(self.heading)]
        old, new = self.result.before.counts[request], self.result.after.counts.get(request)
        text = Text.assemble(f" {f'#{request}':>7}  ", self._share(old), "   ", self._share(new))
        if new and (gain := new.read - old.read):
            text.append(f" {gain:+,} cached", self.palette.hit if gain > 0 else self.palette.miss)
        return text

    def _share(self, counts: Counts | None) -> Text:
        if counts is None:
            return Text("does not fit", self.palette.miss)
        share = counts.read / counts.prompt
        return share_bar(share, self._bar, self.palette).append(f"{share:>5.0%}")
