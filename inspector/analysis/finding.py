"""A finding: one fault, with all the requests that it cost."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from inspector.analysis.fixes import Fixes
from inspector.diagnosis.cause import Cause, Effect, FindingKey
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.logs.request import Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Totals
from inspector.runtime.wording import dollars

# A loss is worth a finding from this share of the whole log's tokens, or this share of its application's.
NOTABLE = 0.02
_OF_APPLICATION = 0.05
# Below this share of the log it is not, however small the application.
_NEGLIGIBLE = 0.003
# One request alone shows no pattern, unless it is this much of the log.
_ONE_REQUEST = 0.1


class Onset(Struct, frozen=True):
    """The request from which on a fault is there."""

    request: Request
    # The last request to the same models before that, if the log shows a time without the fault.
    before: Request | None


class Finding(Struct, frozen=True):
    cause: Cause
    # The tokens that it cost each request, by index.
    losses: Mapping[int, int]
    # None for what concerns the whole cache.
    application: int | None
    # The requests that the evidence is quoted from.
    quoted: tuple[int, ...] = ()
    # Figures that the advice rests on, as a sentence.
    detail: str = ""
    hit_rate_after_fix: float | None = None
    # How many fewer tokens the replay with its fix computed, and how that fix changes what the model sees.
    saved_tokens: int | None = None
    effects: frozenset[Effect] = frozenset()
    # For a fault in the prompts, where it was seen.
    keys: frozenset[FindingKey] = frozenset()
    # Where prices are known: what its lost tokens cost beyond a hit's price, and what its fix saved in the replay.
    lost_cost: float | None = None
    saved_cost: float | None = None
    onset: Onset | None = None
    # Its last request, if the log goes on without it.
    until: Request | None = None
    # The models that it concerns, if the log has others too.
    models: tuple[str, ...] = ()
    # What its fix changes: the prompts, or the server. Neither, where that is more than a setting.
    fixes: Fixes = ()
    deployment: Deployment | None = None
    # The replay with its fix.
    after_fix: Totals | None = None
    # In a long log, how many requests that replay had. Its figures are then scaled to the whole log.
    scaled_from: int | None = None

    @property
    def lost_tokens(self) -> int:
        return sum(self.losses.values())

    @property
    def model_sees(self) -> str | None:
        """In words. None where the fix changes nothing that matters to the model."""
        return "; ".join(effect.value for effect in Effect if effect in self.effects - {Effect.NONE}) or None

    @property
    def examples(self) -> list[int]:
        return sorted(index for index, _ in heapq.nlargest(3, self.losses.items(), key=itemgetter(1)))

    def with_advice(self, advice: str) -> "Finding":
        return replace(self, cause=replace(self.cause, advice=advice))

    def with_note(self, note: str) -> "Finding":
        """With a further sentence at the end of its detail."""
        return replace(self, detail=f"{self.detail} {note}".strip())


def cost_saved(before: Totals, after: Totals) -> float | None:
    """None where no price is known."""
    return before.cost - after.cost if before.cost else None


def with_figures(finding: Finding, before: Totals, after: Totals) -> Finding:
    """With what its fix saves, from the replays without and with that fix."""
    return replace(
        finding,
        hit_rate_after_fix=after.hit_rate,
        saved_tokens=before.computed - after.computed,
        saved_cost=cost_saved(before, after),
        after_fix=after,
    )


def confirmed_by(findings: Iterable[Finding]) -> Confirmed:
    return {finding_key: finding.cause for finding in findings for finding_key in finding.keys}


def worth_telling(losses: Mapping[int, int], application_tokens: int, log_tokens: int) -> bool:
    pattern = (_NEGLIGIBLE if len(losses) > 1 else _ONE_REQUEST) * log_tokens
    return sum(losses.values()) >= max(pattern, least_worth(application_tokens, log_tokens))


def least_worth(application_tokens: int, log_tokens: int) -> float:
    return min(NOTABLE * log_tokens, _OF_APPLICATION * application_tokens)


def application_sizes(reports: Sequence[MissReport]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for report in reports:
        sizes[report.diagnosis.application] += report.prompt_tokens
    return sizes


def replay_text(finding: Finding, rate_before: float) -> str | None:
    """What its fix gave in a replay. The tokens come first, as a longer prompt can raise the rate and save none."""
    if finding.hit_rate_after_fix is None or finding.saved_tokens is None:
        return None
    saved = f"{abs(finding.saved_tokens):,} {'fewer' if finding.saved_tokens >= 0 else 'more'} tokens computed"
    if (money := finding.saved_cost) is not None:
        saved = f"{dollars(abs(money))} {'saved' if money >= 0 else 'dearer'}, {saved}"
    scaled = f" (an estimate, scaled from {finding.scaled_from:,} requests)" if finding.scaled_from else ""
    return f"{saved}, {rate_before:.1%} → {finding.hit_rate_after_fix:.1%}{scaled}"


def effect_text(finding: Finding) -> str | None:
    authority = " A later message has less authority: keep rules and permissions in a system message."
    warning = authority * (Effect.OUT_OF_SYSTEM in finding.effects)
    return finding.model_sees and f"The model then sees {finding.model_sees}, so check its answers.{warning}"
