"""The requests in a vLLM server's own log."""

import ast
import re
import warnings
from datetime import UTC, datetime
from typing import Any

from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem

# Any line of its logger, which is enough to know the file by.
LOG_LINE = re.compile(r"\b(?:INFO|DEBUG|WARNING|ERROR) (\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)\b")
# Older versions log the prompt with the request, and newer ones on a debug line before it.
REQUEST = re.compile(r"(?:Received\srequest\s(\S+):\s|Request\s(\S+)\sdetails:\s)")

_RESPONSE = re.compile(r"Generated response (\S+?)( \(streaming \w+\))?(?: details)?: ")
_STRING = r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|None)(?=,|\.?\s*$)"""
_PROMPT, _OUTPUT = re.compile(f"prompt: {_STRING}"), re.compile(f"output: {_STRING}")
_IDS = re.compile(r"prompt[_ ]token[_ ]ids: (?:\[([\d, ]*)\]|None)")
_OUTPUT_IDS = re.compile(r"output_token_ids: \[([\d, ]*)\]")
_ADAPTER = re.compile(r"lora_name='([^']*)'")
_NO_PROMPT = "The line has no prompt. Run vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG."
# The marks come early in a line. Later on they would be a prompt's own text.
_PREFIX = 300


def vllm_records(stream: TextStream) -> list[Record]:
    """Each as a plain record, with its reply if the log has that too."""
    records: list[Record] = []
    by_id: dict[str, dict[str, Any]] = {}
    detailed: set[str] = set()
    clock = _Clock()
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            records.append(Record(number, problem=TOO_LARGE))
            continue
        marks = filter(None, (REQUEST.search(line, 0, _PREFIX), _RESPONSE.search(line, 0, _PREFIX)))
        found = min(marks, key=re.Match.start, default=None)
        if found is None:
            continue
        rest = line[found.end() :]
        if found.re is _RESPONSE:
            _add_output(by_id.get(found[1], {}), rest, is_delta="delta" in (found[2] or ""))
        elif found[1] in detailed:
            detailed.remove(found[1])
            by_id[found[1]]["adapter"] = _adapter(rest)
        else:
            records.append(_record(number, rest, clock.read(line[: found.start()])))
            by_id[found[1] or found[2]] = records[-1].value or {}
            detailed.update([found[2]] if found[2] else ())
    return records


def _literal(source: str) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        text: str | None = ast.literal_eval(source)
    return text


def _ids(listed: str) -> list[int]:
    return [int(token[:20]) for token in re.findall(r"\d+", listed)]


def _adapter(text: str) -> str | None:
    found = _ADAPTER.search(text)
    return found[1] if found else None


def _record(number: int, rest: str, time: float | None) -> Record:
    if not rest.startswith("prompt: "):
        return Record(number, problem=_NO_PROMPT)
    prompt = _PROMPT.match(rest)
    # Only after the prompt, which could itself hold these words.
    after = rest[prompt.end() :] if prompt else ""
    ids = _IDS.search(after)
    if not prompt or (not ids and "prompt_token_ids" in after):
        return Record(number, problem="The line is cut short.")
    try:
        text = _literal(prompt[1])
    except (ValueError, SyntaxError):
        return Record(number, problem=encoding_problem(rest) or "The prompt is not a Python string.")
    record = {
        "prompt": text,
        "add_special_tokens": False,
        "prompt_token_ids": _ids(ids[1]) if ids and ids[1] else None,
        "adapter": _adapter(after),
        "timestamp": time,
    }
    return Record(number, record)


def _add_output(record: dict[str, Any], rest: str, *, is_delta: bool) -> None:
    if (text := _OUTPUT.match(rest)) and not is_delta:
        try:
            record["output"] = _literal(text[1])
        except (ValueError, SyntaxError):
            record["response"] = []
        record["finish_reason"] = "length" if "finish_reason: length" in rest[text.end() :] else "stop"
    if ids := _OUTPUT_IDS.search(rest, text.end() if text else 0):
        record["output_token_ids"] = (record.get("output_token_ids", []) if is_delta else []) + _ids(ids[1])


class _Clock:
    """The log has no year. A leap year takes every date, and a month that falls far back begins the next."""

    def __init__(self) -> None:
        self._year, self._month = 1972, 1

    def read(self, prefix: str) -> float | None:
        found = LOG_LINE.search(prefix)
        if not found:
            return None
        month, day, hour, minute, second = map(int, found.groups())
        self._year += 4 * (month < self._month - 6)
        self._month = month
        try:
            return datetime(self._year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError:
            return None
