"""A finding: one fault, with all the requests that it cost."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from inspector.diagnosis.cause import Cause, Site
from inspector.diagnosis.miss_report import Confirmed, MissReport

# A loss is worth a finding from this share of its application's tokens, or this share of the whole log's.
_OF_APPLICATION = 0.05
_OF_LOG = 0.02
# Below this share of the log it is not, however small the application.
_NEGLIGIBLE = 0.003
# One request alone shows no pattern, unless it is this much of the log.
_ONE_REQUEST = 0.1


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
    # For a fault in the prompts, where it was seen.
    sites: frozenset[Site] = frozenset()

    @property
    def lost_tokens(self) -> int:
        return sum(self.losses.values())

    @property
    def examples(self) -> list[int]:
        return sorted(index for index, _ in Counter(self.losses).most_common(3))


def confirmed_by(findings: Iterable[Finding]) -> Confirmed:
    return {site: finding.cause for finding in findings for site in finding.sites}


def worth_telling(losses: Mapping[int, int], application_tokens: int, log_tokens: int) -> bool:
    pattern = (_NEGLIGIBLE if len(losses) > 1 else _ONE_REQUEST) * log_tokens
    return sum(losses.values()) >= max(pattern, least_worth(application_tokens, log_tokens))


def least_worth(application_tokens: int, log_tokens: int) -> float:
    return min(_OF_LOG * log_tokens, _OF_APPLICATION * application_tokens)


def application_sizes(reports: Sequence[MissReport]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for report in reports:
        sizes[report.diagnosis.application] += report.prompt.num_tokens
    return sizes
