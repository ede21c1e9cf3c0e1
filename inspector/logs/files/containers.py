"""Tells what kind of file a log is, and splits it into records."""

import re
from collections.abc import Iterator
from enum import StrEnum
from pathlib import PurePath

from engine.errors import UserError
from inspector.logs.envelopes import sglang_log, vllm_log
from inspector.logs.envelopes.call import Entry
from inspector.logs.errors import NoPromptColumn, NotALog
from inspector.logs.files import other_kinds
from inspector.logs.files.csv_records import PROMPT_COLUMNS, csv_records, find_header
from inspector.logs.files.json_records import JsonRecords
from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem


class Container(StrEnum):
    JSON = "json"
    YAML = "yaml"
    PARQUET = "parquet"
    SQLITE = "sqlite"
    # These are also names for `--format`.
    TEXT = "text"
    CSV = "csv"
    VLLM_LOG = "vllm-log"
    SGLANG_LOG = "sglang-log"


_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*(?:[\[\]{"]|\d+\s*,))')
_JSON_STRING = re.compile(r'\s*"(?:[^"\\]++|\\.)*+"\s*')
_CASSETTE = re.compile(r"^(?:http_)?interactions: *(?:\[\])?$", re.MULTILINE)
# A file with any other ending is some other program's, until the user says otherwise.
_PROMPT_FILE_ENDINGS = ("", "txt", "text", "prompts")


def ending_of(path: str) -> str:
    """Without the dot, and before that of a compression."""
    return PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.lower())).suffix[1:]


def detect(first: bytes, head: str, name: str, ending: str, field: str | None) -> Container:
    """By content, and by the file's ending where content leaves room for doubt."""
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    is_json = _JSON_START.match(head) or 2 * sum(line.startswith('{"') for line in lines) > len(lines)
    if not _JSON_START.match(head) and (kind := other_kinds.binary_kind(first, head)):
        raise NotALog(f"{name} is {kind}")
    if is_json:
        if head.startswith('{"log":') and (vllm_log.LOG_LINE.search(head) or sglang_log.MARK.search(head)):
            raise UserError(
                f"{name} is a server's log inside Docker's. Unwrap it: jq -j .log FILE | prefix-inspect analyze -"
            )
        if not field and any(map(vllm_log.is_json_line, lines)):
            return Container.VLLM_LOG
        return Container.SGLANG_LOG if not field and sglang_log.is_log(lines) else Container.JSON
    if ending in ("csv", "tsv"):
        return Container.CSV
    if sglang_log.is_log(head.split("\n")):
        return Container.SGLANG_LOG
    if _CASSETTE.search(head):
        return Container.YAML
    if vllm_log.is_log(head, lines):
        return Container.VLLM_LOG
    if ending in ("json", "jsonl", "ndjson") or not lines:
        return Container.JSON
    header = find_header(head, field)
    # In a file of prompts, a later line could be just the word "text".
    if header and (header.line == 1 or (len(header.columns) > 1 and (ending != "txt" or header.delimiter == "\t"))):
        return Container.CSV
    if all(_JSON_STRING.fullmatch(line) for line in lines[:-1] or lines):
        return Container.JSON
    if (kind := other_kinds.text_kind(head, lines)) or ending not in _PROMPT_FILE_ENDINGS:
        raise NotALog(f"{name} looks like {kind or other_kinds.kind_by_ending(ending)}")
    return Container.TEXT


def records(stream: TextStream, container: Container, name: str, field: str | None) -> Iterator[Record | Entry]:
    match container:
        case Container.CSV:
            yield from _table(stream, name, field)
        case Container.VLLM_LOG:
            yield from vllm_log.read(stream)
        case Container.SGLANG_LOG:
            yield from sglang_log.read(stream)
        case Container.TEXT:
            yield from _text_records(stream)
        case Container.YAML:
            from inspector.logs.files.yaml_records import yaml_records

            yield from yaml_records(stream)
        case _:
            yield from JsonRecords(stream)
    if stream.damage:
        yield Record(stream.lines_read + 1, problem=stream.damage)


def _table(stream: TextStream, name: str, field: str | None) -> Iterator[Record]:
    if header := find_header(stream.head, field):
        yield from csv_records(stream, header)
    elif start := stream.head.strip().partition("\n")[0][:80]:
        lacks = f"{name} has no column " + (f"'{field}'" if field else f"named {', '.join(PROMPT_COLUMNS)}")
        way_out = "Name the column with --field, or add a header row if it has none."
        raise NoPromptColumn(f"{lacks}; it begins '{start}'. {way_out}", f"{lacks}. {way_out}")


def _text_records(stream: TextStream) -> Iterator[Record]:
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            yield Record(number, problem=TOO_LARGE)
        elif line.strip():
            yield Record(number, {"prompt": line.removesuffix("\n").removeprefix("\ufeff")}, encoding_problem(line))
