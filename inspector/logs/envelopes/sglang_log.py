"""The requests in SGLang's request log, as JSON or in Python's notation. A request's lines pair by its `rid`."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.envelopes.call import Entry, ModelCall, PassedOver
from inspector.logs.fields import Fields, literal, mapping
from inspector.logs.files.stream import TOO_LARGE, Record, TextStream, encoding_problem
from inspector.logs.request import Caveat
from inspector.logs.truncation import is_halved

MARK = re.compile(
    r"(?P<text>Receive OpenAI|Receive|Finish): obj=(?=\{|\w+ReqInput\()"
    r'|\{(?="timestamp": ?"[^"]*", ?"event": ?"request\.(?:received|finished))'
)
# It comes early in a line. Later on it would be part of a prompt.
_PREFIX = 200
_TIME = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)")
_EVENTS = {"Receive OpenAI": "request.received.openai", "Receive": "request.received", "Finish": "request.finished"}

# Python's notation is not parsed whole: a cut value is two with dots between, and other objects have any form.
_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_LIST = rf"""\[(?:[\d, ]++|None|{_STRING}|\[[\d, ]*+\])*+\]"""
_VALUE = rf"""(?:{_STRING}|{_LIST}|[\d.]++)"""
_FIELD = re.compile(rf"""(?:\b(\w++)=|'(\w++)': )({_VALUE}(?: \.\.\. {_VALUE})?)?|{_STRING}""")
_REQUEST_KEYS = ("rid", "text", "input_ids", "extra_key", "cache_salt", "lora_path", "received_time", "model")
_REPLY_KEYS = ("text", "output_ids")
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
# What stands in the middle of a list that the JSON format has cut.
_DOTS = "..."

_CUT_OR_MISSING = Caveat("SGLang cut these prompts or left them out. Run it with --log-requests-level 3.", partial=True)


def is_log(lines: Iterable[str]) -> bool:
    """In a log of JSON records, a prompt may quote such a line."""
    marks = ((line, MARK.search(line, 0, _PREFIX)) for line in lines)
    return any(mark and '"' not in line[: mark.start()] for line, mark in marks)


def read(stream: TextStream) -> Iterator[Record | Entry]:
    entries, running, model = list[Record | Entry](), dict[str, int](), None
    for number, line in enumerate(stream.lines(), 1):
        if line is None:
            entries.append(Record(number, problem=TOO_LARGE))
        elif mark := MARK.search(line, 0, _PREFIX):
            try:
                event = _event(line, mark)
                request = mapping(event.get("obj"))
                if event.get("event") == _EVENTS["Receive OpenAI"]:
                    # Nothing ties this line to the others. One server has one model.
                    model = model or request.get("model")
                else:
                    _add(entries, running, number, event, request)
            except RequestError as error:
                entries.append(Record(number, problem=str(error)))
    return (replace(e, facts={**e.facts, "model": model}) if isinstance(e, ModelCall) else e for e in entries)


def _event(line: str, mark: re.Match[str]) -> Fields:
    event = _from_text(line, mark) if mark["text"] else mapping(line[mark.start() :])
    if problem := encoding_problem(line) or (None if event else "The line is cut short."):
        raise RequestError(problem)
    return event


def _add(entries: list[Record | Entry], running: dict[str, int], line: int, event: Fields, request: Fields) -> None:
    has_finished, replies = event.get("event") == _EVENTS["Finish"], event.get("out")
    for at, single in enumerate(_unbatched(request)):
        name = f"{single.get('rid')} {at}"
        reply = replies[at] if isinstance(replies, list) and at < len(replies) else replies
        entry = _call(line, event, single, mapping(reply), name)
        place = running.pop(name, None) if has_finished else None
        if place is None:
            if not has_finished:
                running[name] = len(entries)
            entries.append(entry)
        elif isinstance(entry, ModelCall) and isinstance(received := entries[place], ModelCall):
            sent = entry if entry.request and "prompt_token_ids" in entry.request else received
            entries[place] = replace(sent, line=received.line, response=entry.response, facts=received.facts)


def _unbatched(request: Fields) -> list[Fields]:
    text, ids = request.get("text"), request.get("input_ids")
    has_id_lists = isinstance(ids, list) and ids and isinstance(ids[0], list)
    batch = text if isinstance(text, list) else ids if has_id_lists else None
    if batch is None:
        return [request]
    columns = {key: request.get(key) for key in _REQUEST_KEYS}
    return [
        {key: value[at] if isinstance(value, list) and at < len(value) else value for key, value in columns.items()}
        for at in range(len(batch))
    ]


def _call(line: int, event: Fields, request: Fields, reply: Fields, name: str) -> Entry:
    if name.startswith("HEALTH_CHECK"):
        return PassedOver.OTHER_TRAFFIC
    if event.get("embeds") or "is_cross_encoder_request" in mapping(event.get("obj")):
        return PassedOver.NO_GENERATION
    text, ids = _unless_cut(request.get("text")), _unless_cut(request.get("input_ids"))
    # Beside ids, the text is what they decode to.
    body = {"prompt": text, "prompt_token_ids": ids, "add_special_tokens": False} if ids else {"prompt": text}
    response = {"meta_info": reply.get("meta_info"), **{key: _unless_cut(reply.get(key)) for key in _REPLY_KEYS}}
    facts = {key: request.get(key) for key in ("extra_key", "cache_salt", "lora_path")}
    facts["timestamp"] = event.get("timestamp")
    return ModelCall(
        line,
        body if text or ids else None,
        response if reply else None,
        "plain",
        facts,
        caveats=() if text or ids else (_CUT_OR_MISSING,),
        # A request can begin in one hour's file and end in the next.
        id=(name, str(request["received_time"])) if request.get("received_time") else None,
        source=request,
    )


def _unless_cut(value: Any) -> Any:
    is_cut = is_halved(value) if isinstance(value, str) else isinstance(value, list) and _DOTS in value
    return None if is_cut else value


def _from_text(line: str, mark: re.Match[str]) -> Fields:
    """As the JSON format has it. Empty if the line is cut short."""
    if not line.rstrip().endswith((")", "}", "]")):
        return {}
    request: Fields = {}
    replies: dict[str, list[Any]] | None = None
    for found in _FIELD.finditer(line, mark.end()):
        key, source = found[1] or found[2], found[3]
        if found[1] == "out":
            replies = {name: [] for name in (*_REPLY_KEYS, *_COUNTS)}
        elif source and replies is not None and key in replies:
            replies[key].append(_literal(source))
        elif source and replies is None and key in _REQUEST_KEYS:
            request.setdefault(key, _literal(source))
    rows = (dict(zip(replies or (), row, strict=True)) for row in zip_longest(*(replies or {}).values()))
    time = _TIME.search(line, 0, mark.start())
    return {
        "event": _EVENTS[mark["text"]],
        "timestamp": time and time[1],
        "embeds": line.startswith("Embedding", mark.end()),
        "obj": request,
        "out": [{**row, "meta_info": {key: row[key] for key in _COUNTS}} for row in rows],
    }


def _literal(source: str) -> Any:
    """None for a value that was cut."""
    try:
        return literal(source)
    except ValueError:
        return None
