"""Findings on a hosted cache's breakpoints, lifetime, minimum and settings."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from statistics import median

from msgspec.structs import replace

from engine.text.chat import Chat
from inspector.analysis.advisors.breakpoints import BreakpointAdvisor
from inspector.analysis.advisors.faults import faults
from inspector.analysis.advisors.second_opinion import disagreements
from inspector.analysis.advisors.settings import with_one_value
from inspector.analysis.finding import Finding, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change
from inspector.analysis.result import Analysis
from inspector.diagnosis.alignment import has_history
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import hosted as causes
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import LOGGED_AT, Provider, Tier
from inspector.predict.hosted.cache import Limit
from inspector.predict.hosted.call import PATHS, HostedCall
from inspector.predict.hosted.refusals import REFUSED
from inspector.predict.hosted.rules import Writes
from inspector.runtime.wording import span, visible

NO_LIFETIME = "None is advised: no lifetime on offer outlasts these gaps. Sending the work closer together would help."
KEEP_LIFETIME = (
    "Keep this lifetime. The longer one does not pay: with any other fixes made, it adds {:.0%} to the bill."
)
# A prefix is padded to this much more than the minimum, as its size is an estimate.
_MARGIN = 1.05
# Padding from less than this share of the minimum costs about as much to read as the shared text did to compute.
_WORTH_PADDING = 0.2
# Any conversation begins too short, and DeepSeek computes any prefix twice. From this many losses, it is a pattern.
_LEAST_REPEATS = 5
_NO_TIMES = "The log has no times, so no entry expires here, and no two requests are parallel."
_FORKED = "The text before the change misses too, as DeepSeek had stored no prefix that ends there."
_UNSEEN = (
    "A log cannot tell what was cached before it began or by other traffic, how the provider routes, or what server "
    "tools read."
)


class HostedAdvisor(BreakpointAdvisor):
    def findings(self) -> list[Finding]:
        """Placing breakpoints needs the text, so those of a long log have no fix."""
        found = [finding for finding in self._grouped() if not self._shares_little(finding)]
        if self.history.is_whole:
            found = [*map(self._with_fix, found), *self._forks()]
        return [*found, *super().findings()]

    def declined(self, finding: Finding, dearer: float) -> Finding | None:
        if finding.cause.where == REFUSED:
            return finding
        # Where marks would not pay, it is no fault to have none.
        if finding.cause.title == causes.NO_BREAKPOINT.title and finding.change:
            return None
        if finding.cause.kind == "expiry" and dearer > 0:
            return finding.with_advice(KEEP_LIFETIME.format(dearer)).as_advisory()
        return super().declined(finding, dearer)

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
        analysis = replace(analysis, disagreements=list(disagreements(self.history, analysis.conclusion)))
        return replace(analysis, settings={**names, "replicas": 1}, method=[*method, _UNSEEN], warnings=warnings)

    def _grouped(self) -> Iterator[Finding]:
        """One for each fault, in the words of the form that cost most. One fix places all breakpoints."""
        history, forms = self.history, dict[tuple[str, str], Counter[Cause]]()
        for cause, losses in history.cache_losses.items():
            forms.setdefault((cause.kind, cause.where), Counter())[cause] = sum(losses.values())
        for tokens_by_form in forms.values():
            lost = Losses.total(history.cache_losses[cause] for cause in tokens_by_form)
            applications = {history.application_of(index) or 0 for index in lost}
            size = sum(history.application_tokens[application] for application in applications)
            cause = tokens_by_form.most_common(1)[0][0]
            if cause.where == REFUSED or worth_telling(lost, size, history):
                application = min(applications) if len(applications) == 1 else None
                yield Finding(cause, lost, application)

    def _shares_little(self, finding: Finding) -> bool:
        """Whether the prefix is too seldom or too small a part of the prompts to be worth caching."""
        if finding.cause in (causes.UNDER_MINIMUM, causes.NOT_STORED_YET) and len(finding.losses) < _LEAST_REPEATS:
            return True
        report = self.history[finding.examples[0]]
        if finding.cause == causes.NO_CACHE:
            return finding.losses[report.index] < self.setup.book.of(Provider.OPENAI, None).minimum
        if finding.cause != causes.UNDER_MINIMUM:
            return False
        size = min(report.prompt_tokens, self.setup.rules_of(report.request).minimum)
        return finding.losses[report.index] < _WORTH_PADDING * size

    def _forks(self) -> Iterator[Finding]:
        """On DeepSeek, a turn that changes any text of the one before also loses all that precedes the change."""
        changed = []
        for index, tokens in self.history.cache_losses.get(causes.NOT_STORED_YET, Losses()).items():
            report = self.history[index]
            if report.diagnosis.previous is not None and (cause := self.change_in(report)):
                diagnosis = replace(report.diagnosis, relative=report.diagnosis.nearest, losses=(Loss(cause, tokens),))
                changed.append(replace(report, diagnosis=diagnosis))
        for fault in faults(changed):
            finding, fix = replace(fault.finding(), keys=frozenset(), detail=_FORKED), fault.fix()
            size = sum(self.history.application_tokens[application] for application in fault.applications)
            if fix.steps and not fault.is_compaction() and worth_telling(finding.losses, size, self.history):
                yield replace(finding, change=Change((fix,)), effects=frozenset(step.effect for step in fix.steps))

    def _with_fix(self, finding: Finding) -> Finding:
        call = self.calls[finding.examples[0]]
        match finding.cause.kind:
            case "breakpoint":
                return self._breakpoint(finding, call)
            case "expiry":
                return self._expiry(finding, call)
            case "under_minimum":
                return self._minimum(finding, call)
            case "parallel_writes":
                return finding.with_fix(Change(setup=replace(self.setup, limits=self.setup.limits & ~Limit.NOT_READY)))
            case "setting_changed":
                return self._setting(finding)
        return finding

    def _breakpoint(self, finding: Finding, call: HostedCall) -> Finding:
        if call.is_implicit:
            finding = finding.with_note(
                "OpenAI writes only at the end of the last input, unless you give it a prompt_cache_breakpoint."
            )
        elif call.breakpoints:
            places = ", ".join(_path(call, at) for at in call.breakpoints)
            finding = finding.with_note(f"In #{call.prompt.index} the marks are on: {places}.")
        if finding.cause == causes.OUT_OF_REACH:
            finding = finding.with_note(f"Each looks back {call.rules.lookback} blocks.")
        if finding.cause in (causes.BREAKPOINT_CHANGES, causes.IMPLICIT_BREAKPOINT):
            finding = self.with_evidence(finding, finding.examples[0])
            finding = replace(finding, is_compaction=all(_follows_a_trim(self.history[at]) for at in finding.losses))
            # Any first compaction costs one such miss, and may look like a new conversation.
            if len(finding.losses) == 1 and not finding.in_system_prompt:
                finding = finding.as_advisory()
        change, rule = self.placing(finding.losses)
        return finding.with_fix(change, f"{finding.cause.advice} {rule}" if finding.cause.where == REFUSED else rule)

    def _expiry(self, finding: Finding, call: HostedCall) -> Finding:
        rules, longer = call.rules, self.lengthening(finding.losses)
        is_long = all(call.breakpoints.values()) if rules.takes_breakpoints else call.asks_for_long
        lifetime = span(rules.long_lifetime if is_long else rules.lifetime)
        gap = median((served.idle_seconds or 0) for at in finding.losses if (served := self.history[at].call))
        finding = finding.with_note(f"An entry lives {lifetime}, and the usual gap here is {span(gap)}.")
        if (self.replayer.totals(longer) or self.replayer.now).computed >= self.replayer.now.computed:
            return finding.with_advice(NO_LIFETIME).as_advisory()
        options = {Writes.AT_MARKS: "ttl in each cache mark", Writes.AT_MARKS_OR_END: "prompt_cache_options.ttl"}
        option = options.get(rules.writes, "prompt_cache_retention")
        return finding.with_fix(longer, f'Set {option} to "{rules.long_ttl}".')

    def _minimum(self, finding: Finding, example: HostedCall) -> Finding:
        padding = dict(self.setup.padding)
        for group in self.groups_with(finding.losses):
            shared = median(finding.losses[index] for index in group if index in finding.losses)
            padding |= dict.fromkeys(group, max(round(_MARGIN * self.calls[group[0]].rules.minimum - shared), 0))
        size = round(median(finding.losses.values()))
        note = f"They share about {size:,} tokens, and this model caches from {example.rules.minimum:,}."
        return finding.with_note(note).with_fix(Change(setup=replace(self.setup, padding=tuple(padding.items()))))

    def _setting(self, finding: Finding) -> Finding:
        name = finding.cause.where
        if name == "images":
            return finding.with_fix(*self.placing(finding.losses))
        if name not in (*PATHS, *Tier.__struct_fields__):
            return finding.with_fix(Change(setup=replace(self.setup, ignored=name)))
        return with_one_value(finding, self)


def _follows_a_trim(report: MissReport) -> bool:
    """Whether it is shorter than a conversation that began as it does, which may be all that a compaction shows."""
    if not (nearest := report.diagnosis.nearest) or not isinstance(chat := nearest.request.prompt, Chat):
        return False
    return has_history(chat) and report.prompt.num_tokens < nearest.num_tokens


def _path(call: HostedCall, at: int) -> str:
    """Where a block stands in its record."""
    block, chat = call.blocks[at], call.prompt.request.prompt
    logged = chat.messages[block.message].get(LOGGED_AT) if isinstance(chat, Chat) and block.message is not None else ""
    return str(logged or block.where)
