"""Findings from a log's usage alone. Each is the breaks that have one cause, and its fix gives their reads back."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from statistics import median

from msgspec.structs import replace

from inspector.analysis.advisors.base import Advisor
from inspector.analysis.advisors.breaks import Breaks, lifetime_of
from inspector.analysis.advisors.hosted import KEEP_LIFETIME
from inspector.analysis.finding import Conclusion, Drop, Finding, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change
from inspector.analysis.result import Analysis
from inspector.analysis.sums import NOTABLE
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import usage as causes
from inspector.diagnosis.causes.hosted import EXPIRY
from inspector.logs.envelopes import claude_code
from inspector.logs.log import Log
from inspector.logs.request import Request
from inspector.predict.hosted.rules import rules_by_name
from inspector.predict.reported import ReportedOnly
from inspector.prompts.encoder import Encoder
from inspector.runtime.wording import count, span

# Breaks with a known cause are a finding from this share of the bill.
_WORTH_A_FINDING = 0.005
_LONGER = 'Ask for the longer lifetime: "ttl": "{0}" in each cache mark, or your agent\'s setting for that.'
_NO_LIFETIME = (
    "None is advised: no other lifetime would have kept these. Compact before a long pause, or begin anew after it."
)


class UsageAdvisor(Advisor):
    _earlier: Collection[Request] = ()

    def begin(self, log: Log, encoder: Encoder) -> None:
        self._earlier = log.since.last_calls.values() if log.since else ()

    @cached_property
    def _breaks(self) -> Breaks:
        return Breaks(self.history.reports, self.replayer.pricing, self._earlier)

    def findings(self) -> Iterator[Finding]:
        by_cause: dict[Cause, list[Drop]] = {}
        for drop in self._breaks.drops:
            if drop.cause and drop.lost_tokens and not drop.cause.trims:
                by_cause.setdefault(drop.cause, []).append(drop)
        for cause, drops in by_cause.items():
            losses = Losses((drop.request.index, drop.lost_tokens) for drop in drops)
            finding = Finding(cause, losses, None, detail=" ".join(self._facts(cause, drops)))
            if cause is causes.UNKNOWN:
                # Some providers miss now and then by chance.
                if worth_telling(losses, self.history.sums.prompt_tokens, self.history):
                    yield finding
            elif finding.lost_tokens >= _WORTH_A_FINDING * self.history.paid_tokens:
                yield self._expiry(finding) if cause is EXPIRY else self._mended(finding, drops)

    def _mended(self, finding: Finding, drops: Sequence[Drop]) -> Finding:
        reads = {drop.request.index: drop.lost_tokens for drop in drops if "idle" not in drop.signs}
        if expired := len(drops) - len(reads):
            finding = finding.with_note(f"At {expired:,} of them, the entry had expired as well.")
        return finding.with_fix(self._reading(reads)) if reads else finding

    def _facts(self, cause: Cause, drops: Sequence[Drop]) -> Iterator[str]:
        sessions = len({drop.request.session for drop in drops})
        yield f"{count(len(drops), 'break')}, in {count(sessions, 'session')}."
        if diagnosed := sum(drop.is_diagnosed for drop in drops):
            yield f"The provider itself gave this cause{'' if diagnosed == len(drops) else f' for {diagnosed:,}'}."
        if cause is EXPIRY:
            lifetime = median(lifetime_of(drop.previous, drop.was_long) for drop in drops)
            gap = median(drop.gap_seconds or 0 for drop in drops)
            lives = "may go after" if drops[0].request.reported_written_tokens is None else "lives"
            yield f"An entry {lives} {span(lifetime)}, and the usual pause here is {span(gap)}."
        if cause is causes.SEVERAL_CACHES:
            yield "A call reads an older entry than the last, and a later call reads the one that was passed over."
            return
        read, times = Counter(drop.request.reported_cached_tokens or 0 for drop in drops).most_common(1)[0]
        if read and (times > 1 or self._breaks.openings[read]):
            part = "the tools" if cause is causes.SYSTEM else "the tools, or the tools and the system prompt"
            yield f"{times:,} of them still read {read:,} tokens, a size that other calls share: {part} held."

    def _expiry(self, finding: Finding) -> Finding:
        if not (outlasted := self._outlasted):
            return finding.with_advice(_NO_LIFETIME)
        if rest := len(finding.losses) - len(outlasted):
            finding = finding.with_note(f"No lifetime would help at {rest:,} of them.")
        request = self.history[next(iter(outlasted))].request
        advice = _LONGER.format(ttl := rules_by_name(request.model).long_ttl)
        if claude_code.LACKS in request.caveats:
            advice = f'In Claude Code\'s settings, set promptCacheTtl to "{ttl}".'
        return finding.with_fix(self.with_lifetime(long=True), advice)

    @cached_property
    def _outlasted(self) -> dict[int, int]:
        """By index, the tokens that the longer lifetime would have kept."""
        return {
            drop.request.index: drop.lost_tokens
            for drop in self._breaks.drops
            if drop.cause is EXPIRY
            and drop.signs == ("idle",)
            and drop.request.reported_written_tokens is not None
            and (drop.gap_seconds or 0) <= lifetime_of(drop.previous, True)
        }

    def with_lifetime(self, long: bool) -> Change:
        reads = self._outlasted if long else {index: -read for index, read in self._breaks.kept_by_long.items()}
        return self._reading(reads, long)

    def _reading(self, more: dict[int, int], writes_long: bool | None = None) -> Change:
        setup = self.replayer.setup
        assert isinstance(setup, ReportedOnly)
        return Change(setup=replace(setup, more_read=frozenset(more.items()), writes_long=writes_long))

    def declined(self, finding: Finding, dearer: float) -> Finding:
        return finding.with_advice(KEEP_LIFETIME.format(max(dearer, 0))) if finding.cause.kind == "expiry" else finding

    def conclude(self, found: Conclusion) -> Conclusion:
        drops = self._breaks.drops
        meant = {drop.request.index: drop.lost_tokens for drop in drops if drop.cause and drop.cause.trims}
        return replace(found, drops=drops, compactions=meant)

    def describe(self, analysis: Analysis) -> Analysis:
        hint, remarks = analysis.log.field_hint, []
        warnings = [f"To replay its prompts, pass --field {hint}."] if hint else []
        if self.history.sums.long_tokens and (shorter := self.replayer.totals(self.with_lifetime(long=False))):
            share = (shorter - self.replayer.now).share_of(self.replayer.now)
            result = (
                f"{abs(share):.0%} {'less' if share < 0 else 'more'}" if abs(share) >= NOTABLE else "about the same"
            )
            remarks.append(f"It writes for the longer lifetime. With the shorter one, these calls would cost {result}.")
        return replace(analysis, estimated=True, warnings=warnings, remarks=remarks)
