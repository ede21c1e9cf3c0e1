"""Figures of the latest prompts, for plots."""

from collections.abc import Mapping

from msgspec import Struct

from inspector.analysis.first_token import is_hit
from inspector.view.prompts import PromptView


class Series(Struct, frozen=True):
    """Oldest first."""

    rates: list[float]
    occupancy: list[float]
    # In milliseconds, with whether it was a hit's.
    first_tokens: list[tuple[float, bool]]

    @staticmethod
    def of(every: Mapping[int, PromptView], count: int) -> "Series":
        prompts = list(every.values())[-count:]
        admitted = [(p, p.cached_tokens) for p in prompts if p.cached_tokens is not None]
        return Series(
            [cached / p.num_tokens for p, cached in admitted],
            [p.occupancy for p, _ in admitted if p.occupancy is not None],
            [(p.ttft_ms, is_hit(cached, p.num_tokens)) for p, cached in admitted if p.ttft_ms is not None],
        )

    def times(self, *, hit: bool) -> list[float]:
        return [ms for ms, was_hit in self.first_tokens if was_hit == hit]
