"""What an analysis found."""

from dataclasses import dataclass

from engine import events as ev
from inspector.analysis.first_token import is_hit
from inspector.analysis.leading_miss import LeadingMiss
from inspector.analysis.replay import CacheOptions
from inspector.analysis.shared_prefixes import SharedPrefix
from inspector.logs.encoded import Encoded
from inspector.logs.request import Input, Skipped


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
        return self.prompt.num_tokens

    @property
    def reported(self) -> int | None:
        """The cached tokens that the server itself counted."""
        return self.prompt.request.reported_cached_tokens


@dataclass(frozen=True, slots=True)
class Comparison:
    """Our counts against the server's, over the requests for which the log has them."""

    requests: int
    predicted_tokens: int
    reported_tokens: int
    # Largest difference first.
    differing: list[Outcome]


@dataclass(frozen=True, slots=True)
class Analysis:
    model: str
    # None when the log came as token ids.
    tokenizer: str | None
    cache: CacheOptions
    inputs: list[Input]
    by_time: bool
    # By index, in input order.
    outcomes: dict[int, Outcome]
    shared_prefixes: list[SharedPrefix]
    skipped: list[Skipped]
    warnings: list[str]
    estimated: bool
    evictions: int = 0
    # The engine that ran the log, if one did.
    engine: ev.Ready | None = None
    # Why it ended before the log did.
    failure: str | None = None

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

    def comparison(self) -> Comparison | None:
        pairs = [(outcome, outcome.reported) for outcome in self.outcomes.values() if outcome.reported is not None]
        if not pairs:
            return None
        gaps = sorted(pairs, key=lambda pair: -abs(pair[0].cached_tokens - pair[1]))
        return Comparison(
            requests=len(pairs),
            predicted_tokens=sum(outcome.cached_tokens for outcome, _ in pairs),
            reported_tokens=sum(reported for _, reported in pairs),
            differing=[outcome for outcome, reported in gaps if outcome.cached_tokens != reported],
        )

    def first_token_times(self, *, hit: bool) -> list[float]:
        outcomes = (o for o in self.outcomes.values() if is_hit(o.cached_tokens, o.prompt_tokens) == hit)
        return [outcome.ttft_ms for outcome in outcomes if outcome.ttft_ms is not None]
