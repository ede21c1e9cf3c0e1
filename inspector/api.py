"""`analyze` for other programs. Its fields are the JSON report's, and like those they are only ever added to."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec

from engine.errors import UserError, check_choice, checked_count
from inspector.analysis.resources import Resources
from inspector.config.choose_pipeline import report_on
from inspector.config.server_settings import for_log
from inspector.config.settings import Settings
from inspector.logs.errors import redacting
from inspector.logs.format_names import TITLES
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import parse_prices
from inspector.report import either
from inspector.runtime.workers import Workers

File = str | os.PathLike[str]
Source = File | IO[str] | IO[bytes] | Iterable[File] | Iterable[Mapping[str, Any]] | list[File]


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    kind: str
    where: str
    title: str
    requests: int
    lost_tokens: int
    evidence: tuple[str, ...]
    advice: str
    detail: str
    # The whole log's rate with this one fix. None where none was replayed.
    hit_rate_after_fix: float | None
    # How many fewer tokens that replay computed, and how the fix changes what the model sees, if it does.
    saved_tokens: int | None = None
    model_sees: str | None = None
    # An ISO time, where the log has dates; and dollars, where prices are known.
    since: str | None = None
    lost_cost: float | None = None
    saved_cost: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestResult:
    # From 0, in input order.
    index: int
    prompt_tokens: int
    cached_tokens: int
    matched_blocks: int
    leading_miss: bool
    early_break: bool
    cause: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class SkippedRecord:
    file: str
    line: int
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    requests: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    verdict: str
    leading_block_misses: int
    uncached_tokens: dict[str, int]
    # Largest loss first, in money where prices are known.
    findings: tuple[Finding, ...]
    hit_rate_after_all_fixes: float | None
    # Whether the tokens may differ from the server's. The warnings say why.
    estimated: bool
    warnings: tuple[str, ...]
    skipped: tuple[SkippedRecord, ...]
    per_request: tuple[RequestResult, ...] = field(repr=False)
    # All that `analyze --json` prints.
    json: dict[str, Any] = field(repr=False)
    # "usage" for a log that lacks its prompts. The figures are then the server's own.
    basis: str = "replay"


def analyze(
    log: Source,
    *,
    model: File | None = None,
    tokenizer: File | None = None,
    chat_template: File | None = None,
    format: str | None = None,
    field: str | None = None,
    tenant_field: str | None = None,
    block_size: int | None = None,
    num_blocks: int | None = None,
    cache: str | None = None,
    cache_memory: int | None = None,
    kv_groups: str | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    step_ms: float | None = None,
    kv_cache_dtype: str | None = None,
    tensor_parallel_size: int | None = None,
    slots: int | None = None,
    ctx_size: int | None = None,
    cache_ram: int | None = None,
    cache_reuse: int | None = None,
    slot_prompt_similarity: float | None = None,
    cache_rules: File | None = None,
    prices: Sequence[float] | str | None = None,
    group_by: str | None = None,
    replicas: int = 1,
    router: str | None = None,
    redact: bool = False,
    strict: bool = True,
    jobs: int = 1,
    cluster: str | None = None,
    in_memory: bool = False,
) -> Report:
    """Replay files, or records in memory. The options are those of `prefix-inspect analyze`; memory is in bytes.

    Raises UserError for unusable input, and unless `strict` is false, for any record that has to be skipped.
    """
    block_size = None if block_size is None else checked_count("block_size", block_size)
    num_blocks = None if num_blocks is None else checked_count("num_blocks", num_blocks)
    check_choice("format", format, (None, *TITLES))
    names = [os.fspath(name) if name else None for name in (model, tokenizer, chat_template)]
    settings = Settings(
        names[0],
        names[1],
        names[2],
        format,
        field,
        tenant_field,
        block_size,
        num_blocks,
        cache,
        cache_memory,
        kv_groups=kv_groups,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        step_ms=step_ms,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel_size=tensor_parallel_size,
        slots=slots,
        ctx_size=ctx_size,
        cache_ram=cache_ram,
        cache_reuse=cache_reuse,
        slot_prompt_similarity=slot_prompt_similarity,
        cache_rules=os.fspath(cache_rules) if cache_rules else None,
        prices=None if prices is None else parse_prices(prices),
        group_by=group_by,
    )
    with redacting(redact), Workers(checked_count("jobs", jobs), cluster) as workers:
        read, resources = settings.store(_files(log), workers), Resources(workers, in_memory=in_memory)
        settings = for_log(settings, read)
        encoder = Encoder(settings.text(), read)
        analysis = report_on(settings, read, encoder, checked_count("replicas", replicas), router, resources)
    shown = either.disclosure(analysis, encoder, redact)
    summary = json.loads(json.dumps(either.summary(analysis, shown)))
    if summary["hit_rate"] is None:
        raise UserError(summary["verdict"])
    report = msgspec.convert(
        {**summary, "per_request": list(either.per_request(analysis, shown)), "json": summary}, Report
    )
    if strict and report.skipped:
        first = report.skipped[0]
        raise UserError(f"{first.file}:{first.line}: {first.reason} Pass strict=False to skip bad records.")
    return report


def _files(log: Source) -> list[str | io.BytesIO]:
    if isinstance(log, io.IOBase):
        data = log.read()
        return [io.BytesIO(data.encode(errors="surrogateescape") if isinstance(data, str) else data)]
    if not isinstance(log, str | os.PathLike | Iterable):
        raise UserError(f"A log is a file, a list of files or a list of records, not {type(log).__name__}.")
    items: list[Any] = [log] if isinstance(log, str | os.PathLike | Mapping) else list(log)
    if files := [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]:
        if len(files) < len(items):
            raise UserError('Pass files or records, not both. A prompt as a record is {"prompt": TEXT}.')
        return [*files]
    try:
        return [io.BytesIO("".join(json.dumps(record) + "\n" for record in items).encode())]
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A record cannot be written as JSON: {error}.") from error
