"""What an analysis found."""

from dataclasses import dataclass

from engine import events as ev
from inspector.analysis.leading_miss import LeadingMiss
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.logs.encoder import Encoded
from inspector.logs.request import Skipped


@dataclass(frozen=True, slots=True)
class Outcome:
    prompt: Encoded
    cached_tokens: int
    leading_miss: LeadingMiss | None
    ttft_ms: float | None

    @property
    def index(self) -> int:
        return self.prompt.index

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt.token_ids)


@dataclass(frozen=True, slots=True)
class Analysis:
    model: str
    block_size: int
    # None for an unlimited cache.
    num_blocks: int | None
    # By index, in input order.
    outcomes: dict[int, Outcome]
    shared_prefixes: list[SharedPrefix]
    evictions: int
    skipped: list[Skipped]
    warnings: list[str]
    estimated: bool
    # The engine that ran the log, if one did.
    engine: ev.Ready | None

    @property
    def prompt_tokens(self) -> int:
        return sum(outcome.prompt_tokens for outcome in self.outcomes.values())

    @property
    def cached_tokens(self) -> int:
        return sum(outcome.cached_tokens for outcome in self.outcomes.values())

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def leading_misses(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.leading_miss]

    def first_token_times(self, *, hit: bool) -> list[float]:
        """Of the requests that matched at least one block, or of those that matched none."""
        return [o.ttft_ms for o in self.outcomes.values() if o.ttft_ms is not None and bool(o.cached_tokens) == hit]
