"""Tells what kind of file a log is, and splits it into records."""

import re
from collections.abc import Iterator

from engine.errors import UserError
from inspector.logs.files.csv_records import PROMPT_COLUMNS, csv_records, find_header
from inspector.logs.files.json_records import JsonRecords
from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem
from inspector.logs.files.vllm_log import LOG_LINE, REQUEST, vllm_records

JSON = "json"

_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*(?:[\[\]{"]|\d+\s*,))')
_LOG_TEXT = re.compile(r"""[{,] ?["'](?:messages|prompt)["']: |GenerateReqInput\(|\d:\d\d\S* \W*(?:INFO|DEBUG|WARN)""")
_JSON_STRING = re.compile(r'\s*"(?:[^"\\]++|\\.)*+"\s*')


def detect(stream: TextStream, name: str, field: str | None) -> str:
    """By content, and by the file's ending where content leaves room for doubt."""
    head, ending = stream.head, name.lower().removesuffix(".gz").rpartition(".")[2]
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    if _JSON_START.match(head) or 2 * sum(line.startswith('{"') for line in lines) > len(lines):
        if head.startswith('{"log":') and LOG_LINE.search(head):
            raise UserError(
                f"{name} is a server's log inside Docker's. Unwrap it: jq -j .log FILE | prefix-inspect analyze -"
            )
        return JSON
    if ending in ("csv", "tsv"):
        return "csv"
    if REQUEST.search(head) or sum(bool(LOG_LINE.search(line, 0, 200)) for line in lines) >= 3:
        return "vllm-log"
    if ending in ("json", "jsonl", "ndjson"):
        return JSON
    header = find_header(head, field)
    # In a file of prompts, a later line could be just the word "text".
    if header and (header.line == 1 or (len(header.columns) > 1 and (ending != "txt" or header.delimiter == "\t"))):
        return "csv"
    if 2 * sum(bool(_LOG_TEXT.search(line, 0, 2000)) for line in lines) >= len(lines) > 0:
        raise UserError(
            f"{name} looks like a program's log, in no format that is read here. Extract each request as a line of "
            "JSON; or, if each line really is a prompt, pass --format text."
        )
    return JSON if lines and all(_JSON_STRING.fullmatch(line) for line in lines[:-1] or lines) else "text"


def records(stream: TextStream, container: str, name: str, field: str | None) -> Iterator[Record]:
    if container == "csv":
        header = find_header(stream.head, field)
        if header is None and stream.head.strip():
            wanted = f"'{field}'" if field else f"named {', '.join(PROMPT_COLUMNS)}"
            start = stream.head.strip().partition("\n")[0][:80]
            raise UserError(f"{name} has no column {wanted}; it begins '{start}'. Name the column with --field.")
        yield from csv_records(stream, header) if header else ()
    elif container == "vllm-log":
        yield from vllm_records(stream)
    elif container == "text":
        yield from _text_records(stream)
    else:
        yield from JsonRecords(stream)
    if stream.damage:
        yield Record(stream.lines_read + 1, problem=stream.damage)


def _text_records(stream: TextStream) -> Iterator[Record]:
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            yield Record(number, problem=TOO_LARGE)
        elif line.strip():
            yield Record(number, {"prompt": line.removesuffix("\n").removeprefix("\ufeff")}, encoding_problem(line))
