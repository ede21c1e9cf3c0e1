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
from inspector.predict.replay import Totals
from inspector.runtime.wording import count, dollars
from inspector.tui.bars import share_bar
from inspector.tui.cells import wrap
from inspector.tui.palette import BOLD
from inspector.tui.widgets.panel import ListPanel, Panel
from inspector.view.hosted_options import options_of
from inspector.view.what_if import Setting, WhatIf, settings_of

_AS_SENT = "as sent"


class Changes(ListPanel):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,space,right,l,plus,equals_sign", "change(1)"),
        Binding("left,h,minus", "change(-1)"),
    ]

    settings: Sequence[Setting] = ()
    # A hosted cache's options, each with its choices.
    options: Sequence[tuple[str, list[str]]] = ()
    fixes: Sequence[Finding] = ()
    _options_for: object = None
    at = 0

    def measure(self) -> int:
        ranking = self.state.ranking
        # The rows for the server's settings come before those of the fixes.
        self.settings = settings_of(ranking.replayer.setup) if ranking.replayer else []
        if ranking.replayer is not self._options_for:
            options, self._options_for = options_of(ranking.replayer) if ranking.replayer else {}, ranking.replayer
            self.options = [(name, [_AS_SENT, *choices]) for name, choices in options.items()]
        self.fixes = [finding for finding in ranking.findings if finding.change]
        rows = self._first_fix + len(self.fixes)
        self.at = min(self.at, max(rows - 1, 0))
        self.fit(min(max(rows, 2), max(self.screen.size.height // 4, 4)))
        self.label("What if", "a simulation: the real cache is not changed")
        return rows

    @property
    def _first_fix(self) -> int:
        return len(self.settings) + len(self.options)

    def cursor(self) -> int | None:
        return self.at

    def choose(self, row: int) -> None:
        self.at = row
        self.sync()

    def _servers(self) -> tuple[Deployment, Deployment]:
        """The real one, and the one on trial."""
        now = self.state.ranking.replayer and self.state.ranking.replayer.setup
        assert isinstance(now, Deployment)
        return now, self.state.trial.deployment or now

    def action_change(self, by: int) -> None:
        if self.at < len(self.settings):
            self.state.trial.deployment = self.settings[self.at].step(*self._servers(), by)
        elif self.at < len(self.options):
            (name, choices), chosen = self.options[self.at], self.state.trial.chosen
            was = chosen.get(name, _AS_SENT)
            chosen[name] = choices[((choices.index(was) if was in choices else 0) + by) % len(choices)]
        elif self.num_rows:
            self.state.trial.toggle(self.fixes[self.at - self._first_fix])
        self.state.changed()

    def on_click(self, event: events.Click) -> None:
        if at := self.row_at(event):
            self.at = at[0]
            self.action_change(1)

    def placeholder(self) -> str:
        if self.state.tasks.ranking.busy:
            return "Comparing the prompts…"
        return "No finding has a fix to try." if self.state.ranking.replayer else "No prompts yet."

    def row(self, index: int) -> Text:
        palette = self.palette
        if index < len(self.settings):
            setting = self.settings[index]
            was, tried = map(setting.text, self._servers())
            value = (f"← {tried} →", palette.accent + Style(bold=tried != was))
            note = ("  as it is now" if tried == was else f"  now {was}", palette.muted)
            return self.marked_row(f"{setting.name:<11}", value, note, selected=index == self.at)
        if index < len(self.options):
            name, choices = self.options[index]
            chosen = self.state.trial.chosen.get(name, _AS_SENT)
            parts = (
                (f"[{one}] ", palette.accent + BOLD) if one == chosen else (f" {one}  ", palette.muted)
                for one in choices
            )
            return self.marked_row(f"{name:<12}", *parts, selected=index == self.at)
        finding = self.fixes[index - self._first_fix]
        number = next(at for at, one in enumerate(self.state.ranking.findings, 1) if one is finding)
        return self.marked_row(
            ("[x] " if self.state.trial.has(finding) else "[ ] ", palette.accent),
            f"fix finding {number}, {finding.cause.name}",
            (f": {finding.cause.advice}", palette.muted),
            selected=index == self.at,
        )


class BeforeAfter(Panel):
    """Its totals, then a row for each prompt."""

    heading: Sequence[Text] = ()
    requests: Sequence[int] = ()
    result: WhatIf | None = None
    _summed: object = None
    _scope: object = None

    def measure(self) -> int:
        state, task = self.state, self.state.tasks.what_if
        self.result = task.result if isinstance(task.result, WhatIf) else None
        whose = f" in {state.scope.title}" if state.scope else ""
        self.label(
            f"Before and after{whose}: the largest changes first" + ("…" if task.busy else ""),
            "■ cached □ computed",
        )
        if self.result is None:
            return 0
        if self._summed is not self.result or self._scope is not state.scope:
            # Only once, as a redraw would otherwise go through every prompt.
            self._summed, self._scope = self.result, state.scope
            self.requests = [at for at in self.result.by_change if not state.scope or at in state.scope.prompts]
            self._sums = self.result.totals(self.requests)
        if not self.requests:
            return 0
        self.heading = self._totals(self.result)
        return len(self.heading) + len(self.requests)

    def _totals(self, result: WhatIf) -> list[Text]:
        palette, view, scope = self.palette, self.state.view, self.state.scope
        before, after = self._sums
        saved = before.computed - after.computed
        change = f"{abs(saved):,} {'fewer' if saved > 0 else 'more'}" if saved else "no change"
        rows = [
            ("hit rate", f"{before.hit_rate:.1%}", f"{after.hit_rate:.1%}", ""),
            ("tokens computed", f"{before.computed:,}", f"{after.computed:,}", change),
        ]
        if before.cost:
            cheaper = round(before.cost - after.cost, 6)
            verdict = f"{dollars(abs(cheaper))} {'saved' if cheaper > 0 else 'dearer'}" if cheaper else ""
            rows.append(("cost", dollars(before.cost), dollars(after.cost), verdict))
        # Where writes are billed, more hits can cost more.
        gain = round(before.weight - after.weight, 9) or saved
        style = (palette.hit if gain > 0 else palette.miss if gain else palette.base) + Style(bold=True)
        lines = [
            Text.assemble(f" {name:<16}{old:>11} → ", (f"{new:<10} {note}", style)) for name, old, new, note in rows
        ]
        if result.advice:
            lines += [Text(" ") + line for line in wrap(Text(result.advice), self.line_width - 2, self.app.console)]
        if left_out := self.state.num_refused:
            lines.append(Text(f" Both leave out {count(left_out, 'prompt')} that the server refused.", palette.miss))
        if refused := len(result.refused.keys() & self.requests):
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
        old, new = self.result.before[request], self.result.after.get(request)
        text = Text.assemble(f" {f'#{request}':>7}  ", self._share(old), "   ", self._share(new))
        if new and (gain := new.cached_tokens - old.cached_tokens):
            text.append(f" {gain:+,} cached", self.palette.hit if gain > 0 else self.palette.miss)
        return text

    def _share(self, totals: Totals | None) -> Text:
        if totals is None:
            return Text("does not fit", self.palette.miss)
        share = totals.hit_rate
        return share_bar(share, self._bar, self.palette).append(f"{share:>5.0%}")
