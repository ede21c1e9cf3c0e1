"""The changes that the what-if view is trying."""

from dataclasses import dataclass, field

from engine.cache.kinds import CACHE_KINDS
from inspector.analysis.finding import Finding
from inspector.predict.blocks.deployment import Deployment
from inspector.view.findings import Subject, subject
from inspector.view.what_if import with_kind

_MOST_BLOCKS = 1 << 30


@dataclass(slots=True)
class Trial:
    # The findings whose prompts are fixed.
    fixed: set[Subject] = field(default_factory=set)
    # None for the cache as it is.
    deployment: Deployment | None = None

    def toggle(self, finding: Finding) -> None:
        if finding.fixes:
            self.fixed ^= {subject(finding)}
        elif finding.deployment:
            self.deployment = None if self.has(finding) else finding.deployment

    def has(self, finding: Finding) -> bool:
        return subject(finding) in self.fixed if finding.fixes else self.deployment == finding.deployment

    def resize(self, now: Deployment, by: int) -> None:
        """Twice as large, or half."""
        own = self.deployment or now
        if blocks := own.cache.num_blocks:
            self.deployment = own.with_blocks(min(2 * blocks, _MOST_BLOCKS) if by > 0 else max(blocks // 2, 1))

    def next_kind(self, now: Deployment, by: int) -> None:
        own, kinds = self.deployment or now, list(CACHE_KINDS.values())
        kind = kinds[(kinds.index(own.cache.kind) + by) % len(kinds)]
        # Unless it was resized, start from the real cache, so that cycling through the kinds loses no setting.
        sized = with_kind(own, now.cache.kind).cache
        is_resized = sized.num_blocks != with_kind(with_kind(now, own.cache.kind), now.cache.kind).cache.num_blocks
        self.deployment = with_kind(own if is_resized else now, kind)
