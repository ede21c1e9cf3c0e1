"""A finding is one fault, with all the requests that it cost. A conclusion is all the findings of a history."""

import heapq
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.history import History
from inspector.analysis.replayer import Change
from inspector.analysis.sums import NOTABLE, Sums
from inspector.diagnosis.cause import Cause, Effect, FindingKey, Loss
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.logs.request import Event, Request
from inspector.predict.replay import Totals
from inspector.runtime.wording import dollars

# A loss is worth a finding from NOTABLE of the whole log's tokens, or from this share of its application's.
_OF_APPLICATION = 0.05
# Below this share of the log it is not, however small the application.
_NEGLIGIBLE = 0.003
# One request alone shows no pattern, unless it is this much of the log.
_ONE_REQUEST = 0.1
# This share of a gap to the server's counts is taken for chance, where findings explain the rest.
_NOISE = 0.2
# Where most tokens hit, a small share of them is a large share of the bill. Breaks that cost this share of the bill are
# a finding however rare they are, if each loses about half a prompt.
_OF_THE_BILL = 0.05


class Onset(Struct, frozen=True):
    """The request from which on a fault is there."""

    request: Request
    # The last request to the same models before that, if the log shows a time without the fault.
    before: Request | None
    # The few earlier requests that had a loss of the same sort.
    strays: frozenset[int] = frozenset()
    # False for a rare fault, whose first loss comes late though nothing shows that it began then.
    is_at_start: bool = True


class Example(NamedTuple):
    """One request that a step changes: as logged, with the earlier steps made, and with this one too."""

    logged: Request
    before: Request
    after: Request


class Finding(Struct, frozen=True, eq=False):
    cause: Cause
    # The tokens that it cost each request, by index.
    losses: Mapping[int, int]
    # None for what concerns the whole cache.
    application: int | None
    # The requests that the evidence is quoted from.
    quoted: tuple[int, ...] = ()
    # Figures that the advice rests on, as a sentence.
    detail: str = ""
    # How its fix changes what the model sees.
    effects: frozenset[Effect] = frozenset()
    # For a fault in the prompts, the keys of its losses.
    keys: frozenset[FindingKey] = frozenset()
    # Faults in the prompts that are no findings, as its fix makes theirs needless.
    also_mends: tuple["Finding", ...] = ()
    # Whether it comes of making a conversation shorter now and then, and not on turn after turn.
    is_compaction: bool = False
    # Whether the text that changes is a system prompt, wherever its dialect has that.
    in_system_prompt: bool = False
    # Whether it shows only once other faults are fixed.
    is_hidden: bool = False
    # Where prices are known, what its lost tokens cost beyond a hit's price.
    lost_cost: float | None = None
    onset: Onset | None = None
    # Its last request, if the log goes on without it.
    until: Request | None = None
    # The models that it concerns, if the log has others too.
    models: tuple[str, ...] = ()
    # Its fix. Empty where none can be replayed.
    change: Change = Change()
    example: Example | None = None
    # How its fix changes the log's totals: made alone, and as a step of the plan. It is no step without a `delta`.
    delta_alone: Totals | None = None
    delta: Totals | None = None
    # The log's totals with its fix alone, and with the plan made up to and including it.
    after_fix: Totals | None = None
    after_step: Totals | None = None
    # In a long log, how many requests that replay had. Its figures are then scaled to the whole log.
    scaled_from: int | None = None
    # Whether its losses are what the server's counts fell short of the prediction, and so are in no replay.
    is_shortfall: bool = False

    @property
    def lost_tokens(self) -> int:
        return sum(self.losses.values())

    @property
    def saved_tokens(self) -> int | None:
        return -self.delta.computed if self.delta else None

    @property
    def saved_cost(self) -> float | None:
        return 0 - self.delta.cost if self.delta and self.lost_cost is not None else None

    @property
    def hit_rate_after_fix(self) -> float | None:
        return self.after_fix.hit_rate if self.after_fix else None

    @property
    def model_sees(self) -> str | None:
        """In words. None where the fix changes nothing that matters to the model."""
        return "; ".join(effect.value for effect in Effect if effect in self.effects - {Effect.NONE}) or None

    @property
    def examples(self) -> list[int]:
        """Those that it cost most, without the strays before its onset."""
        strays = self.onset.strays if self.onset else frozenset()
        since = (pair for pair in self.losses.items() if pair[0] not in strays)
        return sorted(index for index, _ in heapq.nlargest(3, since, key=itemgetter(1)))

    def with_advice(self, advice: str) -> "Finding":
        return replace(self, cause=replace(self.cause, advice=advice))

    def with_fix(self, change: Change, advice: str = "") -> "Finding":
        return replace(self.with_advice(advice or self.cause.advice), change=change)

    def as_advisory(self) -> "Finding":
        return replace(self, cause=replace(self.cause, is_advisory=True))

    def declined(self, dearer: float = 0) -> "Finding":
        result = f"cost {dearer:.0%} more" if dearer >= NOTABLE else "saved next to nothing"
        noted = replace(self, effects=frozenset()).with_note(f'The usual fix is: "{self.cause.advice}"')
        return noted.with_advice(f"None is advised: in a replay, the usual one {result}.")

    def with_note(self, note: str) -> "Finding":
        """With a further sentence at the end of its detail."""
        return replace(self, detail=f"{self.detail} {note}".strip())


Sign = Event | Literal["idle", "other_model", "shorter_prompt"]


class Drop(Struct, frozen=True):
    """A call that hit less than the one before it in its conversation, or far less than that one had sent."""

    request: Request
    previous: Request
    fell: bool
    # At most this many more would have hit, had it begun with all of the previous prompt.
    lost_tokens: int
    gap_seconds: float | None
    # What the log shows between the two. It may be no cause.
    signs: tuple[Sign, ...]
    # None for a call that is not known to be of a conversation, or for a fall that may be chance.
    cause: Cause | None = None
    # Whether the provider named that cause, and whether the entry before it was for the longer lifetime.
    is_diagnosed: bool = False
    was_long: bool = False
    lost_cost: float | None = None

    @property
    def sign_keys(self) -> list[str]:
        return [sign.name.lower() if isinstance(sign, Event) else sign for sign in self.signs]


class Conclusion(Struct, frozen=True, dict=True):
    # The steps of the plan in their order. A finding that is no step stands before the first that saves less.
    findings: Sequence[Finding] = ()
    # The log's totals without the plan and with it. None if it has no step.
    before_fixes: Totals | None = None
    after_fixes: Totals | None = None
    # With only the steps that change requests, as `--write-fixed` makes them. None if it has no such step.
    after_rewriting: Totals | None = None
    # By request, what rare trims of a conversation cost.
    compactions: Mapping[int, int] = {}
    # Text that was sent before and missed, and is part of no finding and no compaction; and its largest part.
    unexplained_tokens: int = 0
    largest_other: Finding | None = None
    # Only where nothing is predicted.
    drops: Sequence[Drop] | None = None

    @cached_property
    def confirmed(self) -> Confirmed:
        every = (one for finding in self.findings for one in (*finding.also_mends, finding))
        return {key: finding.cause for finding in every for key in finding.keys}

    @cached_property
    def drops_by_index(self) -> dict[int, Drop]:
        return {drop.request.index: drop for drop in self.drops or ()}

    @property
    def steps(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.delta]

    @property
    def saved_tokens(self) -> int | None:
        return (
            self.before_fixes.computed - self.after_fixes.computed if self.before_fixes and self.after_fixes else None
        )

    @property
    def saved_cost(self) -> float | None:
        before, after = self.before_fixes, self.after_fixes
        return before.cost - after.cost if before and after and before.cost else None

    def losses_of(self, report: MissReport) -> list[Loss]:
        """What cost a request, in the prediction and beyond it. Largest first."""
        losses = report.losses(self.confirmed) if report.cache_losses or report.diagnosis.losses else []
        if (drop := self.drops_by_index.get(report.index)) and drop.cause:
            losses.append(Loss(drop.cause, drop.lost_tokens))
        for finding in self.findings:
            if finding.is_shortfall and (tokens := finding.losses.get(report.index)):
                # Its evidence is of other requests.
                losses.append(Loss(replace(finding.cause, evidence=()), tokens))
        return sorted(losses, key=itemgetter(1), reverse=True)

    def cause_of(self, report: MissReport) -> Cause | None:
        return next((cause for cause, _ in self.losses_of(report)), None)

    def leaves_gap(self, sums: Sums) -> bool:
        """Whether the server's counts differ from the prediction by notably more than the findings explain."""
        explained = sum(one.lost_tokens for one in self.findings if one.is_shortfall)
        rest = sums.mispredicted_tokens - explained * sums.reported_prompt_tokens / max(sums.predicted_prompt_tokens, 1)
        return sums.disagrees and rest >= max(NOTABLE * sums.reported_prompt_tokens, _NOISE * sums.mispredicted_tokens)

    def why_not_healthy(self, sums: Sums) -> str | None:
        """Why there may be something to fix, though there is no finding."""
        if self.leaves_gap(sums):
            return f"the server reports {sums.reported_rate:.1%}, which our prediction does not explain"
        if self.unexplained_tokens and self.unexplained_tokens >= NOTABLE * sums.prompt_tokens:
            return f"{self.unexplained_tokens / sums.prompt_tokens:.0%} of the tokens were sent before and missed"
        return None if self.drops is None else "nothing is predicted, so a fault may not show"


def worth_telling(losses: Mapping[int, int], application_tokens: int, history: History) -> bool:
    lost, log_tokens = sum(losses.values()), history.sums.prompt_tokens
    pattern = (_NEGLIGIBLE if len(losses) > 1 else _ONE_REQUEST) * log_tokens
    is_costly = lost >= max(_OF_THE_BILL * history.paid_tokens, len(losses) * log_tokens / len(history) / 2, 1)
    return is_costly or lost >= max(pattern, least_worth(application_tokens, log_tokens))


def least_worth(application_tokens: int, log_tokens: int) -> float:
    return min(NOTABLE * log_tokens, _OF_APPLICATION * application_tokens)


def replay_text(finding: Finding) -> str | None:
    """What its step gave in a replay. The tokens come first, as a longer prompt can raise the rate and save none."""
    if not (finding.delta and finding.after_step) or finding.saved_tokens is None:
        return None
    before, after = (finding.after_step - finding.delta).hit_rate, finding.after_step.hit_rate
    saved = f"{abs(finding.saved_tokens):,} {'fewer' if finding.saved_tokens >= 0 else 'more'} tokens computed"
    if (money := finding.saved_cost) is not None:
        saved = f"{dollars(abs(money))} {'saved' if money >= 0 else 'dearer'}, {saved}"
    scaled = f" (an estimate, scaled from {finding.scaled_from:,} requests)" if finding.scaled_from else ""
    if finding.is_shortfall:
        scaled = " (an estimate from the server's counts)"
    return f"{saved}, {before:.1%} → {after:.1%}{scaled}"


def effect_text(finding: Finding) -> str | None:
    warning = ""
    if Effect.OUT_OF_SYSTEM in finding.effects:
        warning = " A later message has less authority: keep rules and permissions in a system message."
    return finding.model_sees and f"The model then sees {finding.model_sees}, so check its answers.{warning}"
