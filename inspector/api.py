"""`analyze` for other programs. Its fields are the JSON report's, and like those they are only ever added to."""

import io
import json
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import IO, Any

import msgspec

from engine.errors import UserError, checked_count
from inspector.analysis.budget import Budget
from inspector.analysis.run import analyze_log
from inspector.config.settings import OPTIONS, Settings
from inspector.logs.errors import redacting
from inspector.report.redactor import Redactor
from inspector.report.schema import Finding as Finding
from inspector.report.schema import SkippedRecord as SkippedRecord
from inspector.report.summary import per_request, summarize
from inspector.runtime.workers import Workers

File = str | os.PathLike[str]
Source = File | IO[str] | IO[bytes] | Iterable[File] | Iterable[Mapping[str, Any]] | list[File]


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
class Report:
    requests: int
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float
    verdict: str
    leading_block_misses: int
    uncached_tokens: dict[str, int]
    # In the order of the plan.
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
    since: str | date | None = None,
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
    offload_memory: int | None = None,
    offload_blocks: int | None = None,
    offload_chunk: int | None = None,
    offload_disk: bool = False,
    offload_backend: str | None = None,
    replica_field: str | None = None,
    replicas: int | None = None,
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
    given = {name: _plain(value) for name, value in locals().items() if name in OPTIONS}
    files, settings = _files(log), Settings(**given, redact=redact)
    paths = [*(file for file in files if isinstance(file, str)), *settings.paths]
    with redacting(redact, paths), Workers(checked_count("jobs", jobs), cluster) as workers:
        analysis = analyze_log(files, settings, Budget(workers, in_memory=in_memory))
    summary = summarize(analysis, redactor := Redactor(analysis.encoder, redact))
    if summary.hit_rate is None:
        raise UserError(summary.verdict)
    printed = json.loads(json.dumps(msgspec.to_builtins(summary)))
    report = msgspec.convert({**printed, "per_request": list(per_request(analysis, redactor)), "json": printed}, Report)
    if strict and analysis.bad_records:
        first = report.skipped[analysis.skipped.index(analysis.bad_records[0])]
        raise UserError(f"{first.file}:{first.line}: {first.reason} Pass strict=False to skip bad records.")
    return report


def _plain(value: Any) -> Any:
    """Paths, and whole numbers such as numpy's, as the command line would give them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return operator.index(value) if isinstance(value, numbers.Integral) else value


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
