"""The file of `analyze --write-fixed`."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import click
from msgspec import to_builtins
from msgspec.structs import replace

from inspector.analysis.result import Analysis
from inspector.cli import outputs
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.fields import Fields
from inspector.logs.files.containers import Container
from inspector.logs.files.stream import Record
from inspector.logs.formats.content import STAND_IN
from inspector.logs.originals import LogFile, Original
from inspector.logs.request import FIXED_COPY, PROXY_LOG, Request
from inspector.logs.server_facts import SERVER
from inspector.patching.counts import without_counts
from inspector.patching.fixed_log import Chains, Patcher
from inspector.patching.paths import put
from inspector.patching.records import Logged, logged_in, provider_in, record_of
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.wording import count, listed


def write(name: str, analysis: Analysis, steps: int | None) -> None:
    copy = _FixedCopy(analysis)
    lines = copy.lines()
    first = (FIXED_COPY + line[1:] if line.startswith("{") else line for line in islice(lines, 1))
    outputs.write(name, chain(first, lines), private=True)
    said = [f"Wrote {count(analysis.num_requests, 'request')}, {len(analysis.fixed):,} of them fixed."]
    if others := [str(at) for at, one in enumerate(analysis.findings[:steps], 1) if one.delta and not one.example]:
        said.append(f"A log cannot hold the fix of finding {listed(others)}, so it lacks that saving.")
    if any(finding.is_shortfall for finding in analysis.findings):
        said.append("It has no counts of the server's, so the findings that rest on those will not show in it.")
    if remade := len(copy.patcher.remade):
        said.append(f"{count(remade, 'record')} had no place for a fix, and became OpenAI's, without other fields.")
    if copy.left_out:
        said.append(f"It lacks {count(copy.left_out, 'record')} that could not be read.")
    if copy.has_stand_ins:
        said.append("Some of its images, audio or files are stand-ins: put your own back before you send it.")
    click.echo(" ".join(said), err=True)


class _FixedCopy:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, history = analysis, analysis.history
        self.patcher = Patcher(analysis.log, partial(provider_in, analysis.setup))
        self.left_out, self.has_stand_ins = 0, False
        self._chains = Chains({report.index: report.request for report in history.values()}, analysis.fixed)
        # A request that no fix changes is cached otherwise too, once the others of its application are fixed.
        self._applications = {history[index].diagnosis.application for index in analysis.fixed}
        prompts = analysis.encoder.for_fixes().encode_all(analysis.fixed.values())
        self._tokens = {prompt.index: prompt.num_tokens for prompt in prompts if isinstance(prompt, TokenizedRequest)}

    def lines(self) -> Iterator[str]:
        texts: dict[str, Iterator[tuple[int, str | None]]] = {}
        for file, original, requests in self.patcher.records():
            if isinstance(original.entry, Record) and original.entry.problem:
                lines = texts.setdefault(file.source.name, enumerate(file.lines(), 1))
                yield from self._unreadable(file, original.place.line, lines)
                continue
            for record in self._records(file, original, requests):
                line = json.dumps(record, ensure_ascii=False)
                self.has_stand_ins |= bool(STAND_IN.search(line))
                yield line + "\n"

    def _unreadable(self, file: LogFile, number: int, lines: Iterator[tuple[int, str | None]]) -> Iterator[str]:
        """A line of JSON Lines is copied. Any other broken record has no text that would stay one bad record."""
        text = next((text for at, text in lines if at >= number), None) if file.container is Container.JSON else None
        if text and not text.lstrip().startswith("["):
            yield text.strip() + "\n"
        else:
            self.left_out += 1

    def _records(self, file: LogFile, original: Original, requests: list[Request]) -> list[Any]:
        history, record = self._analysis.history, record_of(original.entry)
        # A table may count its times in days, which only its reader knows.
        if any(own.time not in (None, one.time) for own, one in zip(original.requests, requests, strict=False)):
            return list(map(self._plain, requests))
        affected = [history[one.index] for one in requests if self._is_affected(one.index)]
        for number, request in enumerate(requests):
            if request.index in self._analysis.fixed or (request.link and affected):
                found = logged_in(original.entry, file.options.field, number, len(requests))
                if not (patched := found and self._patched(replace(found, record=record), request.index)):
                    return list(map(self._plain, requests))
                record = patched.record
        if affected and isinstance(record, dict):
            record = self._without_counts(record, affected[0], has_ids=bool(requests[0].server_ids))
        return [record]

    def _is_affected(self, index: int) -> bool:
        history = self._analysis.history
        return index in history and history[index].diagnosis.application in self._applications

    def _patched(self, found: Logged, index: int) -> Logged | None:
        logged = self._analysis.history[index].request
        fixed = self._analysis.fixed.get(index, logged)
        return self.patcher.fixed(found, logged, fixed, self._chains.held(found.own, logged, fixed))

    def _without_counts(self, record: Fields, report: MissReport, *, has_ids: bool) -> Any:
        logged, tokens = report.request, report.prompt.num_tokens
        fixed, size = self._analysis.fixed.get(logged.index, logged), logged.reported_prompt_tokens
        outdated = list(to_builtins(logged.tier or {})) if fixed.tier != logged.tier else []
        if has_ids and fixed.prompt != logged.prompt:
            record, outdated = put(record, ["prompt_token_ids"], None), [*outdated, "prompt_token_ids"]
        return without_counts(record, size and round(size * self._tokens.get(logged.index, tokens) / tokens), outdated)

    def _plain(self, logged: Request) -> Any:
        fixed = self._analysis.fixed.get(logged.index, logged)
        record = self.patcher.plain(replace(fixed, output=logged.output)).record
        server = logged.server or self._analysis.log.server
        return record | {SERVER: to_builtins(server)} if server and PROXY_LOG in record else record
