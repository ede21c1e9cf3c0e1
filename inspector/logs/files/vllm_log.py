"""The requests in a vLLM server's own log."""

import ast
import re
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem

# Any line of its logger, which is enough to know the file by.
LOG_LINE = re.compile(r"\b(?:INFO|DEBUG|WARNING|ERROR) (\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)\b")
# Older versions log the prompt with the request, and newer ones on a debug line before it.
REQUEST = re.compile(r"(?:Received\srequest\s(\S+):\s|Request\s(\S+)\sdetails:\s)")

_PROMPT = re.compile(r"""prompt: ('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|None)(?=,|\.?\s*$)""")
_IDS = re.compile(r"prompt[_ ]token[_ ]ids: (?:\[([\d, ]*)\]|None)")
_ADAPTER = re.compile(r"lora_name='([^']*)'")
_NO_PROMPT = "The line has no prompt. Run vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG."


def vllm_records(stream: TextStream) -> Iterator[Record]:
    """Each as a plain record."""
    details: dict[str, Record] = {}
    clock = _Clock()
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            yield Record(number, problem=TOO_LARGE)
        elif found := REQUEST.search(line, 0, 1000):
            received, detailed = found.groups()
            rest = line[found.end() :]
            if detailed:
                details[detailed] = _record(number, rest, clock.read(line[: found.start()]))
            elif record := details.pop(received, None):
                if record.value and (adapter := _ADAPTER.search(rest)):
                    record.value["adapter"] = adapter[1]
                yield record
            else:
                yield _record(number, rest, clock.read(line[: found.start()]))
    yield from details.values()


def _record(number: int, rest: str, time: float | None) -> Record:
    if not rest.startswith("prompt: "):
        return Record(number, problem=_NO_PROMPT)
    prompt = _PROMPT.match(rest)
    # Only after the prompt, which could itself hold these words.
    ids = prompt and _IDS.search(rest, prompt.end())
    if not prompt or (not ids and "prompt_token_ids" in rest[prompt.end() :]):
        return Record(number, problem="The line is cut short.")
    try:
        with warnings.catch_warnings(action="ignore"):
            text = ast.literal_eval(prompt[1])
    except (ValueError, SyntaxError):
        return Record(number, problem=encoding_problem(rest) or "The prompt is not a Python string.")
    adapter = _ADAPTER.search(rest, prompt.end())
    record: dict[str, Any] = {
        "prompt": text,
        "add_special_tokens": False,
        "prompt_token_ids": [int(token[:20]) for token in re.findall(r"\d+", ids[1])] if ids and ids[1] else None,
        "adapter": adapter and adapter[1],
        "timestamp": time,
    }
    return Record(number, record)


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
