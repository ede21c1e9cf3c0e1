"""The prompts by application, session, model or tenant, for the dashboard's overview."""

from collections.abc import Hashable, Sequence
from enum import StrEnum

from more_itertools import map_reduce
from msgspec import Struct

from inspector.analysis.finding import Finding
from inspector.analysis.overview import GROUPINGS
from inspector.analysis.sums import Sums, sums_by
from inspector.diagnosis.document import telling_line
from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.prices import Pricing
from inspector.runtime.background import giving_way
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
        if self is GroupBy.APPLICATION:
            return report.application
        return GROUPINGS[self].key(report) or (report.prompt.model if self is GroupBy.MODEL else None)

    def name_of(self, key: Hashable) -> str:
        if self is GroupBy.TENANT:
            return tenant_name(key if isinstance(key, str) else None)
        return visible(str(key or "not named"))


class RequestGroup(Struct, frozen=True):
    by: GroupBy
    key: Hashable
    # For an application, a line of its system prompt.
    text: str
    sums: Sums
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


def groups_of(
    reports: Sequence[MissReport], by: GroupBy, pricing: Pricing | None, findings: Sequence[Finding]
) -> list[RequestGroup]:
    """Most tokens computed first."""
    members, sums = map_reduce(reports, by.key), sums_by(giving_way(reports), by.key, pricing)
    ranked, groups = sorted(sums, key=lambda key: -sums[key].uncached_tokens), []
    for place, key in enumerate(ranked):
        first, last, text = members[key][0].request, members[key][-1].request, ""
        lost = [sum(finding.losses.get(report.index, 0) for report in members[key]) for finding in findings]
        if by is GroupBy.APPLICATION and place < _NAMED:
            others = (members[other][0].request.prompt for other in ranked[:_COMPARED] if other != key)
            text = telling_line(first.prompt, last.prompt, others) or "(no steady system prompt)"
        worst = findings[lost.index(max(lost))] if any(lost) else None
        groups.append(
            RequestGroup(
                by, key, visible(text), sums[key], worst, by is GroupBy.TENANT and bool(key) and not first.salt
            )
        )
    return groups
