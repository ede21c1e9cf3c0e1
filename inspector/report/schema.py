"""The JSON report, schema 1. Its keys are a contract: add to them, and rename none.

docs/json.md says what each means. A figure that is unknown is null. A part that a report lacks is `UNSET`, and has
no key.
"""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

Json = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Edit:
    path: str
    # None where the field is absent.
    before: str | None
    after: str | None


# The Python API exports these two.
@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    kind: str
    where: str = ""
    title: str = ""
    application: int | None = None
    requests: int = 0
    examples: tuple[int, ...] = ()
    lost_tokens: int = 0
    evidence: tuple[str, ...] = ()
    evidence_from: tuple[int, ...] = ()
    advice: str = ""
    detail: str = ""
    # The whole log's rate with this one fix. None where none was replayed.
    hit_rate_after_fix: float | None = None
    saved_tokens: int | None = None
    model_sees: str | None = None
    scaled_from_requests: int | None = None
    since: str | None = None
    since_index: int | None = None
    began_in_log: bool = False
    until_index: int | None = None
    release: str | None = None
    models: tuple[str, ...] = ()
    lost_cost: float | None = None
    saved_cost: float | None = None
    saved_seconds: float | None = None
    # Whether only the server's counts show it, so that a log without them cannot.
    from_server_counts: bool = False
    # Whether it fails no gate, and whether `--allow compaction` or `--allow system` covers it.
    is_advisory: bool = False
    is_compaction: bool = False
    in_system_prompt: bool = False
    hit_rate_after_step: float | None = None
    # What its step changes in one request, and that request's index.
    edits: tuple[Edit, ...] = ()
    edits_in: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SkippedRecord:
    file: str
    line: int
    reason: str


class Cost(Struct, kw_only=True):
    total: float = 0
    without_cache: float = 0
    saved_by_all_fixes: float | None = None
    per_month: float | None = None
    per_1000_requests: float = 0
    requests: int = 0
    reported_requests: int = 0
    unpriced_models: list[str] = []
    prices: str = "genai-prices"
    estimated: bool = False


class Reported(Struct, kw_only=True):
    requests: int
    prompt_tokens: int
    cached_tokens: int | None = None
    hit_rate: float | None = None
    # None where nothing was predicted.
    agrees: bool | None = None
    predicted_cached_tokens: int | None = None
    # Of the whole log: by the server's counts where it has them, and else as predicted.
    headline_hit_rate: float | None = None
    differing_requests: int = 0
    largest_differences: list[Json] = []


class Since(Struct):
    start: str | float
    earlier_calls: int
    unopened_files: int


class Prefill(Struct):
    seconds: float
    seconds_without_cache: float
    tokens_per_second: float


class Summary(Struct, kw_only=True):
    schema: int = 1
    basis: Literal["replay", "usage"] = "replay"
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    hit_rate: float | None = None
    hit_rate_definition: str = ""
    estimated: bool = False
    leading_block_misses: int = 0
    avoidable_leading_block_misses: int = 0
    early_breaks: int = 0
    verdict: str = ""
    uncached_tokens: dict[str, int] = {}
    findings: list[Finding] = []
    hit_rate_after_all_fixes: float | None = None
    hit_rate_after_plan: float | None = None
    saved_tokens_after_all_fixes: int | None = None
    compactions: Json = {}
    unexplained_tokens: int = 0
    capacity_curve: list[Json] = []
    hit_rate_ceiling: float | None = None
    num_blocks_for_95_percent: int | None = None
    size_for_95_percent: Json | None = None
    capacity_options: list[Json] = []
    preemptions: int = 0
    recomputed_tokens: int = 0
    routers: list[Json] = []
    tenants: list[Json] = []
    diagnosis_disagreements: list[Json] = []
    timing_side_channel: list[Json] = []
    model: str | None = None
    tokenizer: str | None = None
    cache: str | None = None
    cache_was_given: bool = False
    cache_rules: str | None = None
    kv_groups: str | None = None
    block_bytes: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    step_ms: float | None = None
    block_size: int | None = None
    num_blocks: int | None = None
    replicas: int | None = None
    router: str | None = None
    evicted_blocks: int = 0
    shared_prefixes: list[Json] = []
    warnings: list[str] = []
    inputs: list[Json] = []
    files_passed_over: int = 0
    duplicate_records: int = 0
    order: Literal["time", "input"] = "input"
    skipped: list[SkippedRecord] = []
    skipped_records: int = 0
    cost: Cost | UnsetType = UNSET
    prefill: Prefill | UnsetType = UNSET
    timeline: list[Json] | UnsetType = UNSET
    timeline_seconds: int | UnsetType = UNSET
    # For `agent:` with no `--group-by`, `groups` has the projects.
    groups: list[Json] | UnsetType = UNSET
    sessions: list[Json] | UnsetType = UNSET
    since: Since | UnsetType = UNSET
    written_tokens: int | UnsetType = UNSET
    offload_tokens: int | UnsetType = UNSET
    offload_blocks: int | UnsetType = UNSET
    offload_chunk: int | UnsetType = UNSET
    offload_disk: bool | UnsetType = UNSET
    offload_backend: str | UnsetType = UNSET
    slots: int | UnsetType = UNSET
    kv_unified: bool | UnsetType = UNSET
    cache_ram: int | UnsetType = UNSET
    slot_prompt_similarity: float | UnsetType = UNSET
    cache_reuse: int | UnsetType = UNSET
    step_ms_range: Json | UnsetType = UNSET
    cache_drops: list[Json] | UnsetType = UNSET
    reported: Reported | UnsetType = UNSET
    engine: Json | UnsetType = UNSET
    other_cache: "Summary | UnsetType" = UNSET
    other_cache_error: str | UnsetType = UNSET

    def caches(self) -> list["Summary"]:
        return [self, *(() if self.other_cache is UNSET else self.other_cache.caches())]

    def findings_not_in(self, other: "Summary") -> list[Finding]:
        known = {(finding.kind, finding.where) for finding in other.findings}
        return [finding for finding in self.findings if (finding.kind, finding.where) not in known]
