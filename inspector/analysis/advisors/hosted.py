"""Findings on a hosted cache's breakpoints, lifetime, minimum and settings.

A fix is judged by its cost, writes included.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from statistics import median

from msgspec.structs import replace

from inspector.analysis.advisors.breakpoints import BreakpointAdvisor
from inspector.analysis.advisors.excerpts import LogExcerpt, in_a_row
from inspector.analysis.advisors.prompts import prompt_findings
from inspector.analysis.finding import Conclusion, Finding, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change
from inspector.analysis.result import Analysis
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import hosted as causes
from inspector.predict.hosted.cache import ALL_LIMITS, Limit
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.refusals import REFUSED
from inspector.predict.hosted.rules import Writes
from inspector.runtime.wording import span, visible

# A prefix is padded to this much more than the minimum, as its size is an estimate.
_MARGIN = 1.05
_NO_TIMES = "The log has no times, so no entry expires here, and no two requests are parallel."
_UNSEEN = (
    "A log cannot tell what was cached before it began or by other traffic, how the provider routes, or what server "
    "tools read."
)


class HostedAdvisor(BreakpointAdvisor):
    def conclude(self, of_prompts: Conclusion) -> Conclusion:
        if not self.history.is_whole:
            return self._from_excerpts(of_prompts)
        findings = [*of_prompts.findings, *map(self._explained, self._unexplained)]
        return self.with_all_fixes(replace(of_prompts, findings=findings))

    def describe(self, analysis: Analysis) -> Analysis:
        release, method = f"its guide of {self.setup.book.dated}", []
        by_model = {request.model: self.setup.rules_of(request) for request in analysis.log.representatives}
        for model, rules in islice(by_model.items(), 3):
            lifetime = span(rules.long_lifetime if rules.long_by_default else rules.lifetime)
            facts = f"caches from {rules.minimum:,} tokens, for {lifetime} by default"
            if rules.writes is Writes.NOWHERE:
                facts = "caches nothing"
            method.append(f"{rules.provider} cache, by {release} · {visible(model[:60]) if model else 'it'} {facts}")
        encoder = analysis.encoder
        names = {"model": encoder.options.model_name, "tokenizer": encoder.tokenizer.name, "cache_rules": release}
        warnings = [] if analysis.log.by_time or len(self.history) == 1 else [_NO_TIMES]
        return replace(analysis, settings={**names, "replicas": 1}, method=[*method, _UNSEEN], warnings=warnings)

    @cached_property
    def _unexplained(self) -> list[Finding]:
        """One for each fault, in the words of the form that cost most. One fix places all breakpoints."""
        history, forms, findings = self.history, dict[tuple[str, str], Counter[Cause]](), []
        for cause, losses in history.cache_losses.items():
            forms.setdefault((cause.kind, cause.where), Counter())[cause] = sum(losses.values())
        for tokens_by_form in forms.values():
            lost = Losses.total(history.cache_losses[cause] for cause in tokens_by_form)
            applications = {history.application_of(index) or 0 for index in lost}
            size = sum(history.application_tokens[application] for application in applications)
            cause = tokens_by_form.most_common(1)[0][0]
            if cause.where == REFUSED or worth_telling(lost, size, history.sums.prompt_tokens):
                application = min(applications) if len(applications) == 1 else None
                findings.append(Finding(cause, lost, application))
        return findings

    def _from_excerpts(self, of_prompts: Conclusion) -> Conclusion:
        """Placing breakpoints needs the text. So each fault of a long log is studied where it cost most."""

        @cache
        def studied(places: range) -> tuple[LogExcerpt, Conclusion]:
            excerpt = LogExcerpt(self, places)
            return excerpt, excerpt.advisor.conclude(prompt_findings(excerpt.advisor))

        def around(finding: Finding | None) -> tuple[LogExcerpt, Conclusion]:
            losses = finding.losses.items() if finding else ()
            return studied(in_a_row(((self.history.arrival_of(at) or 0, n) for at, n in losses), self.history))

        findings = list(of_prompts.findings)
        for whole in self._unexplained:
            excerpt, found = around(whole)
            same = (
                one
                for one in found.findings
                if (one.cause.kind, one.cause.where) == (whole.cause.kind, whole.cause.where)
            )
            there = next(same, None)
            findings.append(
                excerpt.scaled(replace(there, application=whole.application), whole.losses) if there else whole
            )
        excerpt, found = around(max(findings, key=lambda finding: finding.lost_tokens, default=None))
        if not found.after_fixes:
            return replace(of_prompts, findings=findings)
        scale = self.history.sums.prompt_tokens / excerpt.advisor.history.sums.prompt_tokens
        if findings and found.findings:
            scale = sum(one.lost_tokens for one in findings) / sum(one.lost_tokens for one in found.findings)
        now = self.replayer.now
        after = excerpt.scaled_totals(now, found.after_fixes, scale)
        return replace(of_prompts, findings=findings, before_fixes=now, after_fixes=after, on_writes=found.on_writes)

    def _explained(self, finding: Finding) -> Finding:
        call = self.calls[finding.examples[0]]
        match finding.cause.kind:
            case "breakpoint" if finding.cause.where == REFUSED:
                places = ", ".join(call.blocks[at].where for at in call.breakpoints)
                finding = finding.with_note(f"In #{call.prompt.index} the marks are on: {places}.")
                return self.with_fix(finding, self.placing(finding.losses))
            case "breakpoint":
                return self._breakpoint(finding, call)
            case "expiry":
                return self._expiry(finding, call)
            case "under_minimum":
                return self._minimum(finding, call)
            case "parallel_writes":
                return self.with_fix(finding, self._without(Limit.NOT_READY))
            case "setting_changed":
                return self._setting(finding)
        return finding

    def _without(self, limit: Limit) -> Change:
        return Change(setup=replace(self.setup, limits=ALL_LIMITS & ~limit))

    def _breakpoint(self, finding: Finding, call: HostedCall) -> Finding:
        if call.is_implicit:
            finding = finding.with_note(
                "OpenAI writes only at the end of the last input, unless you give it a prompt_cache_breakpoint."
            )
        elif call.breakpoints:
            places = ", ".join(call.blocks[at].where for at in call.breakpoints)
            finding = finding.with_note(f"In #{call.prompt.index} the marks are on: {places}.")
        if finding.cause == causes.OUT_OF_REACH:
            finding = finding.with_note(f"Each looks back {call.rules.lookback} blocks.")
        placed, advice = self.placing(finding.losses), finding.cause.advice
        best = self.cheapest(placed, placed + self.lengthening(finding.losses))
        saved = self.replayer.now.computed - self.totals(best).computed
        # With no entries to read, a second fault costs nothing yet. It shows once the breakpoints are placed.
        for lifted, words in self._further_fixes(finding) if 2 * saved < finding.lost_tokens else ():
            more = self.totals(best).computed - self.totals(placed + lifted).computed
            if self.pays(placed + lifted) and 2 * more >= finding.lost_tokens:
                advice += f" Marks alone save little here, so the replay also {words}."
                return self.with_fix(finding, placed + lifted, advice)
        if self.pays(best):
            if best != placed:
                advice += f' Give them "ttl": "{call.rules.long_ttl}", as the calls are far apart.'
            return self.with_fix(finding.with_note(f"With the fix, the input costs {self.versus(best)}."), best, advice)
        if saved > 0:
            advice = f"None is advised: with its dearer writes, marking this text would cost {self.versus(best)}."
            return self.with_fix(finding, best, advice)
        return finding.with_advice("None is advised: in a replay with marks placed, no entry was read in its lifetime.")

    def _further_fixes(self, finding: Finding) -> Iterator[tuple[Change, str]]:
        yield self._without(Limit.NOT_READY), "sends one request first, and the rest when its first token has come"
        calls = [call for index, call in self.calls.items() if index in finding.losses]
        names = dict.fromkeys(name for call in calls for name in call.settings)
        varying = " and ".join(name for name in names if len({call.settings.get(name) for call in calls}) > 1)
        yield (
            self._without(Limit.SETTINGS),
            f"keeps {varying or 'the thinking blocks'} the same from request to request",
        )

    def _expiry(self, finding: Finding, call: HostedCall) -> Finding:
        rules, longer, reports = (
            call.rules,
            self.lengthening(finding.losses),
            list(map(self.history.__getitem__, finding.losses)),
        )
        is_long = all(call.breakpoints.values()) if rules.takes_breakpoints else call.asks_for_long
        lifetime = span(rules.long_lifetime if is_long else rules.lifetime)
        gap = median((report.call and report.call.idle_seconds) or 0 for report in reports)
        finding = finding.with_note(f"An entry lives {lifetime}, and the usual gap here is {span(gap)}.")
        if self.totals(longer).computed >= self.replayer.now.computed:
            advice = (
                "None is advised: no lifetime on offer outlasts these gaps. "
                "Sending the work closer together would help."
            )
            if rules.takes_breakpoints and not any(report.cached_tokens for report in reports):
                advice += " As it is, the marks only make the input dearer."
            return finding.with_advice(advice)
        if self.pays(longer):
            options = {Writes.AT_MARKS: "ttl in each cache_control", Writes.AT_MARKS_OR_END: "prompt_cache_options.ttl"}
            how = f'Set {options.get(rules.writes, "prompt_cache_retention")} to "{rules.long_ttl}".'
            pays = "It pays for its dearer writes: the" if rules.long_write_price > rules.write_price else "The"
            return self.with_fix(finding, longer, f"{how} {pays} input costs {self.versus(longer)}.")
        dearer = f"does not pay for its dearer writes: the input would cost {self.versus(longer)}"
        return self.with_fix(finding, longer, f'Keep this lifetime. "{rules.long_ttl}" {dearer}.')

    def _minimum(self, finding: Finding, example: HostedCall) -> Finding:
        padding: dict[int, int] = {}
        for group in self.groups_with(finding.losses):
            shared = median(finding.losses[index] for index in group if index in finding.losses)
            padding |= dict.fromkeys(group, max(round(_MARGIN * self.calls[group[0]].rules.minimum - shared), 0))
        setup = replace(self.setup, edit=lambda call: replace(call, padding=padding.get(call.prompt.index, 0)))
        padded, size = self.placing(finding.losses) + Change(setup=setup), round(median(finding.losses.values()))
        finding = finding.with_note(
            f"They share about {size:,} tokens, and this model caches from {example.rules.minimum:,}."
        )
        if self.pays(padded):
            return self.with_fix(
                finding.with_note(f"Lengthened and marked, the input costs {self.versus(padded)}."), padded
            )
        advice = f"None is advised: lengthened to the minimum, the input would cost {self.versus(padded)}."
        return self.with_fix(finding, padded, advice)

    def _setting(self, finding: Finding) -> Finding:
        name, alike = finding.cause.where, {index for group in self.groups_with(finding.losses) for index in group}
        if name == "images":
            return self.with_fix(finding, self.placing(finding.losses))

        def pinned(call: HostedCall) -> HostedCall:
            if call.prompt.index not in alike:
                return call
            if finding.cause == causes.DROPPED_THINKING:
                return replace(call, rules=replace(call.rules, drops_thinking=False))
            return replace(call, settings={key: value for key, value in call.settings.items() if key != name})

        # Not the values themselves, which may hold a schema or a user's name.
        values = {next((value for key, value in self.calls[at].settings.items() if key == name), None) for at in alike}
        if len(values) > 1:
            finding = finding.with_note(f"These requests have {len(values):,} values for it.")
        return self.with_fix(finding, Change(setup=replace(self.setup, edit=pinned)))
