"""The rows of a table that has a prompt column."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from inspector.logs.fields import canonical, literal_as_json
from inspector.logs.files.json_records import parse
from inspector.logs.files.stream import MAX_RECORD_CHARS, TOO_LARGE, Record, TextStream, encoding_problem

PROMPT_COLUMNS = ("prompt", "text", "messages", "prompt_token_ids", "input", "hash_ids")

# A table of calls without their prompts has one of these.
_USAGE_COLUMNS = ("cached_tokens", "cache_read_input_tokens", "cached_input_tokens", "call_type", "usage_details")
_JSON_COLUMNS = frozenset(
    {"messages", "tools", "prompt_token_ids", "output_token_ids", "chat_template_kwargs", "hash_ids"}
)
_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, and its cells may hold any of them unquoted.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 20
_COUNT_COLUMNS = ("tokens", "_count", "_length")
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}([,.'\u2019 \u00a0\u202f])[0-9]{3}(\1[0-9]{3})*")


class CsvHeader(Struct, frozen=True):
    line: int
    delimiter: str
    columns: tuple[str, ...]
    # Whether a space follows each delimiter, as people type it. In other tables a cell may begin with a space.
    is_spaced: bool


def find_header(head: str, field: str | None) -> CsvHeader | None:
    """The row that names a prompt column. Rows above it are titles, which may hold such a word too."""
    wanted = {canonical(field), canonical(field.partition(".")[0])} if field else {*PROMPT_COLUMNS, *_USAGE_COLUMNS}
    found = []
    for number, line in enumerate(head.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS], 1):
        for delimiter in [found for found in _DELIMITERS if found in line] or _NO_DELIMITER:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), ())
            columns = tuple(map(canonical, cells))
            if wanted.intersection(columns):
                found.append(CsvHeader(number, delimiter, columns, f"{delimiter} " in line))
    return next((header for header in found if _all_names(header.columns)), found[0] if found else None)


def _all_names(columns: tuple[str, ...]) -> bool:
    """A title has gaps or numbers. Only a data frame's index, in front, has no name."""
    named = columns if columns[0] else columns[1:]
    return all(re.match(r"[^\W\d]", column) for column in named)


def csv_records(stream: TextStream, header: CsvHeader) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    # A line ending inside quotes is part of its prompt.
    lines = stream.lines(keep_endings=True)
    for _ in range(header.line):
        next(lines)
    too_large = False

    def checked() -> Iterator[str]:
        nonlocal too_large
        for line in lines:
            too_large |= line is None
            yield line or "\n"

    rows = csv.reader(checked(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        first = header.line + rows.line_num + 1
        try:
            cells = next(rows, None)
        except csv.Error as error:
            last = header.line + rows.line_num
            yield Record(first, problem=f"Not valid CSV, up to line {last}: {error}. Check its quotes.")
            continue
        if cells is None:
            return
        if too_large:
            too_large = False
            yield Record(first, problem=TOO_LARGE)
        elif any(cell.strip() for cell in cells) and not _is_header(cells, header):
            yield _record(first, cells, header)


def _is_header(cells: list[str], header: CsvHeader) -> bool:
    """Joined files repeat their header."""
    return len(cells) == len(header.columns) and all(
        len(cell) < 100 and canonical(cell) == column for cell, column in zip(cells, header.columns, strict=True)
    )


def _structured(cell: str) -> Any:
    """JSON, or the Python form that pandas writes."""
    try:
        return parse(cell)
    except ValueError as error:
        try:
            return literal_as_json(cell)
        except ValueError:
            raise error from None


def _without_separators(cell: str, delimiter: str) -> str:
    """A count such as 12,345. A single decimal sign stays: a comma in a table with semicolons, and else a point."""
    grouped = _GROUPED_DIGITS.fullmatch(cell.strip())
    if not grouped or cell.count("," if delimiter == ";" else ".") == 1:
        return cell
    return grouped[0].replace(grouped[1], "")


def _record(line: int, cells: list[str], header: CsvHeader) -> Record:
    width = len(header.columns)
    if any(cell.strip() for cell in cells[width:]):
        problem = f"The row has {len(cells)} cells and the header {width}. Quote cells that hold {header.delimiter!r}."
        return Record(line, problem=problem)
    if problem_of_encoding := encoding_problem("".join(cells)):
        return Record(line, problem=problem_of_encoding)
    row: dict[str, Any] = {}
    for column, cell in zip(header.columns, cells, strict=False):
        if not cell or not column:
            continue
        if column.endswith(_COUNT_COLUMNS):
            cell = _without_separators(cell, header.delimiter)
        try:
            value = _structured(cell) if column in _JSON_COLUMNS else cell
        except ValueError as error:
            return Record(line, problem=f"The {column} cell is not JSON: {error}")
        if row.setdefault(column, value) != value:
            return Record(line, problem=f"Two columns are named {column}, and they differ. Rename one.")
    if row.keys().isdisjoint(PROMPT_COLUMNS) and not set(header.columns[: len(cells)]).isdisjoint(PROMPT_COLUMNS):
        row["prompt"] = ""
    return Record(line, row)
