"""The requests in a vLLM server's own log, as text or from its JSON formatter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from engine.errors import RequestError
from inspector.logs import times
from inspector.logs.envelopes.call import Entry, ModelCall, PassedOver
from inspector.logs.fields import Fields, at_path, literal, mapping, unquoted
from inspector.logs.files.json_records import parse
from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem
from inspector.logs.request import Caveat
from inspector.logs.truncation import CUT

# Any line of its logger, which is enough to know the file by.
LOG_LINE = re.compile(r"\b(?:INFO|DEBUG|WARNING|ERROR) (\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)\b")

# Older versions log the prompt with the request, and newer ones on a debug line before it.
_REQUEST = re.compile(r"(?:Received\srequest\s(\S+):\s|Request\s(\S+)\sdetails:\s)")
_BODY = re.compile(r"Request (\S+) JSON body: ")
_RESPONSE = re.compile(r"Generated response (\S+?)( \(streaming \w+\))?(?: details)?: ")
_JSON_LINE = re.compile(r'\{(?=[^{]*"levelname")')
_MARKS = (_REQUEST, _BODY, _RESPONSE)
# On every line but the body's, the id stands between a route's prefix and a prompt's number.
_ID = re.compile(r"(?:chatcmpl-|cmpl-)?(.*?)(?:-\d{1,4})?")
_STRING = r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|None)(?=,|\.?\s*$)"""
_PROMPT, _OUTPUT = re.compile(f"prompt: {_STRING}"), re.compile(f"output: {_STRING}")
_IDS = re.compile(r"prompt[_ ]token[_ ]ids: (?:\[([\d, ]*)\]|None)")
_OUTPUT_IDS = re.compile(r"output_token_ids: \[([\d, ]*)\]")
_ADAPTER = re.compile(r"lora_name='([^']*)'")
_NO_PROMPT = "The line has no prompt. Run vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG."
_CUT_BODY = "Its JSON body is cut short. Run vLLM without --max-log-len."
_SALT_UNKNOWN = Caveat(
    "The JSON body cannot be read, so a cache_salt may be lost. If it is cut short, run vLLM without --max-log-len."
)
_PAIRED_BY_ORDER = Caveat("An X-Request-Id hides which of several waiting bodies is whose. The latest was taken.")
# The marks come early in a line. Later on they would be part of a prompt.
_PREFIX = 300
# A request's lines follow its body within a moment, so no more bodies than this lie between.
_NEAR = 64


@dataclass(slots=True)
class _Body:
    line: int
    time: float | None
    # Empty if it cannot be read, and `problem` then says why.
    fields: Fields
    problem: str = _CUT_BODY
    is_served: bool = False


@dataclass(slots=True)
class _Served:
    line: int
    # The prompt, or else why its lines have none.
    prompt: Record
    # How many bodies came before it.
    bodies_before: int
    facts: Fields
    body: _Body | None
    caveats: tuple[Caveat, ...] = ()


def is_log(head: str, lines: list[str]) -> bool:
    return (
        bool(_REQUEST.search(head) or _BODY.search(head))
        or sum(bool(LOG_LINE.search(line, 0, 200)) for line in lines) >= 3
    )


def is_json_line(line: str) -> bool:
    record = unquoted(line) if '"levelname"' in line[:_PREFIX] else None
    return isinstance(record, dict) and "message" in record and str(record.get("name")).startswith("vllm")


def read(stream: TextStream) -> Iterator[Record | Entry]:
    served, bodies, problems = list[_Served](), list[_Body](), list[Record]()
    by_id, body_by_id, detailed = dict[str, _Served](), dict[str, _Body](), set[str]()
    clock = _Clock()
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            problems.append(Record(number, problem=TOO_LARGE))
            continue
        line, time = _message_and_time(line)
        found = min(filter(None, (mark.search(line, 0, _PREFIX) for mark in _MARKS)), key=re.Match.start, default=None)
        if found is None:
            continue
        rest, time = line[found.end() :], time or clock.read(line[: found.start()])
        if found.re is _BODY:
            bodies.append(_body(number, time, rest))
            body_by_id[found[1]] = bodies[-1]
        elif found.re is _RESPONSE:
            if request := by_id.get(found[1]):
                _add_output(request.facts, rest, is_delta="delta" in (found[2] or ""))
        elif found[1] in detailed:
            detailed.remove(found[1])
            by_id[found[1]].facts["adapter"] = _adapter(rest)
        else:
            name, prompt = found[1] or found[2], _record(number, rest)
            facts = {"timestamp": time, "adapter": None if prompt.value else _adapter(rest)}
            bare_id = _ID.fullmatch(name)
            body = body_by_id.get(name) or (body_by_id.get(bare_id[1]) if bare_id else None)
            by_id[name] = _Served(number, prompt, len(bodies), facts, body)
            served.append(by_id[name])
            if found[2]:
                detailed.add(found[2])
    yield from problems
    yield from _calls(served, bodies)


def _body(line: int, time: float | None, text: str) -> _Body:
    try:
        return _Body(line, time, mapping(text))
    except RequestError as error:
        return _Body(line, time, {}, str(error))


def _is_marked(text: str) -> bool:
    return any(mark.search(text) for mark in _MARKS)


def _message_and_time(line: str) -> tuple[str, float | None]:
    """A line of the JSON formatter as its message and time. Any other stays as it is."""
    try:
        # Docker and kubectl put a name or a time in front.
        start = _JSON_LINE.search(line, 0, _PREFIX)
        record = parse(line[start.start() :]) if start and not _is_marked(line[: start.start()]) else {}
    except ValueError:
        # It is cut short. Read as plain text, its request is then reported as cut short.
        return line, None
    return str(record.get("message", line)), times.seconds(str(record.get("asctime")).replace(",", "."))


def _calls(served: list[_Served], bodies: list[_Body]) -> Iterator[Record | Entry]:
    if not served:
        # Its body lines were picked out of the log.
        served = [_Served(b.line, Record(b.line, problem=_NO_PROMPT), 0, {"timestamp": b.time}, b) for b in bodies]
    _pair(served, bodies)
    # One server has one cache, whichever of its names a client uses. An adapter has a name of its own.
    model = next((s.body.fields.get("model") for s in served if s.body and not s.facts.get("adapter")), None)
    bodies_read, cut_at = set[int](), _cut_length(served)
    for request in served:
        body, prompt = request.body.fields if request.body else {}, request.prompt.value
        if prompt is None and not body:
            unread_body = request.body if request.prompt.problem == _NO_PROMPT else None
            yield Record(request.line, problem=(unread_body or request.prompt).problem)
        elif prompt is not None or id(body) not in bodies_read:
            # A body with several prompts has lines for each.
            bodies_read.add(id(body))
            sender = {key: body[key] for key in ("cache_salt", "user") if key in body}
            record, caveats = {**(prompt or body), **sender, "model": model}, request.caveats
            if request.body and not body:
                caveats += (_SALT_UNKNOWN,)
            if prompt and len(prompt["prompt"] or "") == cut_at:
                caveats += (CUT,)
            yield ModelCall(request.line, record, facts=request.facts, caveats=caveats, source=body)
    yield from (PassedOver.UNSERVED for body in bodies if not body.is_served)


def _cut_length(served: list[_Served]) -> int | None:
    """--max-log-len leaves no mark. Without ids it shows only in that several prompts end at one round length."""
    prompts = (request.prompt.value for request in served if request.prompt.value)
    lengths = [len(prompt["prompt"] or "") for prompt in prompts if not prompt["prompt_token_ids"]]
    most = max(lengths, default=0)
    return most if most and lengths.count(most) > 1 and (most % 50 == 0 or most.bit_count() == 1) else None


def _pair(served: list[_Served], bodies: list[_Body]) -> None:
    """A client's X-Request-Id replaces the id on every line but the body's. Those are paired by their place."""
    for request in served:
        if request.body:
            request.body.is_served = True
    for request in served:
        near = [] if request.body else bodies[max(request.bodies_before - _NEAR, 0) : request.bodies_before]
        waiting = [body for body in near if not body.is_served]
        text = (request.prompt.value or {}).get("prompt") or ""
        fitting = [body for body in waiting if (last := _last_text(body.fields)) and last in text]
        if candidates := fitting or waiting:
            request.body = candidates[-1]
            request.body.is_served = True
            request.caveats = (_PAIRED_BY_ORDER,) if len(candidates) > 1 else ()


def _last_text(body: Fields) -> str:
    text = body.get("prompt") or at_path(body, "messages[-1].content")
    return text.strip() if isinstance(text, str) else ""


def _ids(listed: str) -> list[int]:
    return [int(token[:20]) for token in re.findall(r"\d+", listed)]


def _adapter(text: str) -> str | None:
    found = _ADAPTER.search(text)
    return found[1] if found else None


def _record(number: int, rest: str) -> Record:
    if not rest.startswith("prompt: "):
        return Record(number, problem=_NO_PROMPT)
    prompt = _PROMPT.match(rest)
    # Only after the prompt, which could itself hold these words.
    after = rest[prompt.end() :] if prompt else ""
    ids = _IDS.search(after)
    if not prompt or (not ids and "prompt_token_ids" in after):
        return Record(number, problem="The line is cut short.")
    try:
        text = literal(prompt[1])
    except ValueError:
        return Record(number, problem=encoding_problem(rest) or "The prompt is not a Python string.")
    record = {
        "prompt": text,
        "add_special_tokens": False,
        "prompt_token_ids": _ids(ids[1]) if ids and ids[1] else None,
        "adapter": _adapter(after),
    }
    return Record(number, record)


def _add_output(record: dict[str, Any], rest: str, *, is_delta: bool) -> None:
    if (text := _OUTPUT.match(rest)) and not is_delta:
        try:
            record["output"] = literal(text[1])
        except ValueError:
            return
        record["finish_reason"] = "length" if "finish_reason: length" in rest[text.end() :] else "stop"
    if ids := _OUTPUT_IDS.search(rest, text.end() if text else 0):
        record["output_token_ids"] = (record.get("output_token_ids", []) if is_delta else []) + _ids(ids[1])


class _Clock:
    """The log has no year. A leap year takes every date, and the next begins where the month falls far back."""

    def __init__(self) -> None:
        self._year, self._month = 1972, 1

    def read(self, prefix: str) -> float | None:
        found = LOG_LINE.search(prefix)
        if not found:
            return None
        month, day, hour, minute, second = map(int, found.groups())
        if month < self._month - 6:
            self._year += 4
        self._month = month
        try:
            return datetime(self._year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError:
            return None
