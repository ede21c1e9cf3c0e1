"""The prompts by application, session, model or tenant, for the dashboard's overview."""

from collections import Counter
from collections.abc import Hashable, Sequence
from enum import StrEnum

from msgspec import Struct

from inspector.analysis.finding import Finding
from inspector.diagnosis.document import telling_line
from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.prices import Pricing
from inspector.runtime.wording import tenant_name, visible

# The `_NAMED` largest applications get a line of their text, chosen to tell them from the `_COMPARED` largest.
_COMPARED, _NAMED = 10, 100


class GroupBy(StrEnum):
    APPLICATION = "application"
    SESSION = "session"
    MODEL = "model"
    TENANT = "tenant"

    def key(self, report: MissReport) -> Hashable:
        """The same as `analyze --group-by` has."""
        request = report.prompt.request
        match self:
            case GroupBy.APPLICATION:
                return report.diagnosis.application
            case GroupBy.SESSION:
                return request.session or request.thread
            case GroupBy.MODEL:
                return request.adapter or report.prompt.model
            case GroupBy.TENANT:
                return request.salt or request.user

    def name_of(self, key: Hashable) -> str:
        if self is GroupBy.TENANT:
            return tenant_name(key if isinstance(key, str) else None)
        return str(key + 1) if isinstance(key, int) else visible(str(key or "not named"))


class Group(Struct, frozen=True):
    by: GroupBy
    key: Hashable
    # For an application, a line of its system prompt.
    text: str
    prompts: int
    prompt_tokens: int
    cached_tokens: int
    cost: float | None
    # The finding that cost it the most tokens.
    finding: Finding | None
    # A tenant that is known by its `user` field has no salt, and so shares the cache.
    is_user: bool

    @property
    def name(self) -> str:
        return self.by.name_of(self.key)

    @property
    def title(self) -> str:
        return f"{'user' if self.is_user else self.by} {self.name}"

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


def groups_of(reports: Sequence[MissReport], by: GroupBy, pricing: Pricing, findings: Sequence[Finding]) -> list[Group]:
    """Most tokens computed first."""
    members: dict[Hashable, list[MissReport]] = {}
    for report in reports:
        members.setdefault(by.key(report), []).append(report)
    ranked = sorted(members.items(), key=lambda pair: sum(one.cached_tokens - one.prompt_tokens for one in pair[1]))
    groups = []
    for place, (key, own) in enumerate(ranked):
        lost = Counter({at: sum(one.losses.get(r.index, 0) for r in own) for at, one in enumerate(findings)})
        worst, tokens = next(iter(lost.most_common(1)), (0, 0))
        priced = [rates.of(r.counts) for r in own if (rates := pricing.rates(r.prompt.request, r.prompt_tokens))]
        text = None
        if by is GroupBy.APPLICATION and place < _NAMED:
            others = (theirs[0].prompt.request.prompt for other, theirs in ranked[:_COMPARED] if other != key)
            text = (
                telling_line(own[0].prompt.request.prompt, own[-1].prompt.request.prompt, others)
                or "(no steady system prompt)"
            )
        sizes = len(own), sum(one.prompt_tokens for one in own), sum(one.cached_tokens for one in own)
        cost = sum(priced) if priced else None
        is_user = by is GroupBy.TENANT and bool(key) and not own[0].prompt.request.salt
        finding = findings[worst] if tokens else None
        groups.append(Group(by, key, visible(text or ""), *sizes, cost, finding, is_user))
    return groups
