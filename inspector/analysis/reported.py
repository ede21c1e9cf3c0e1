"""The server's own counts, where the log has them, against our prediction."""

from collections.abc import Iterable

from msgspec import Struct

from inspector.analysis.finding import NOTABLE
from inspector.diagnosis.miss_report import MissReport

# Two tokenizers differ by less than this factor on ordinary text.
OTHER_LENGTH = 1.6


class Comparison(Struct, frozen=True):
    """Over the requests for which the log has the server's cached tokens."""

    requests: int
    predicted_tokens: int
    predicted_prompt_tokens: int
    reported_tokens: int
    reported_prompt_tokens: int
    # The server's tokens by which each prediction is off, in either direction.
    unexplained_tokens: float
    # Largest difference first.
    differing: list[MissReport]

    @property
    def reported_rate(self) -> float:
        return self.reported_tokens / self.reported_prompt_tokens

    @property
    def predicted_rate(self) -> float:
        return self.predicted_tokens / self.predicted_prompt_tokens

    @property
    def agrees(self) -> bool:
        return self.unexplained_tokens < NOTABLE * self.reported_prompt_tokens


def compare_with_server(reports: Iterable[MissReport]) -> Comparison | None:
    # Where the log lacks a prompt's length, ours stands in.
    counted = [
        (report, cached, max(report.prompt.request.reported_prompt_tokens or report.prompt_tokens, cached))
        for report in reports
        if (cached := report.reported) is not None
    ]
    if not counted:
        return None
    gaps = sorted(counted, key=lambda row: -abs(row[0].cached_tokens - row[1]))
    return Comparison(
        requests=len(counted),
        predicted_tokens=sum(report.cached_tokens for report, _, _ in counted),
        predicted_prompt_tokens=sum(report.prompt_tokens for report, _, _ in counted),
        reported_tokens=sum(cached for _, cached, _ in counted),
        reported_prompt_tokens=sum(total for _, _, total in counted),
        unexplained_tokens=sum(abs(r.cached_tokens * total / r.prompt_tokens - cached) for r, cached, total in counted),
        differing=[report for report, cached, _ in gaps if report.cached_tokens != cached],
    )
