"""Gemini CLI's sessions: one object with all messages, or lines, which give a message again each time it changes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, counts_in, in_order
from inspector.logs.fields import Fields, label, mapping, objects
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("Gemini CLI logs neither its system prompt nor its tools.", partial=True)
KEYS = ("project_hash", "tokens", "$set", "$rewind_to", "$patch")


def matches(record: Fields) -> bool:
    return {"session_id", "project_hash"} <= record.keys() or (record.get("type") == "gemini" and "tokens" in record)


def is_other_line(record: Fields) -> bool:
    return {"id", "type"} <= record.keys() or all(key.startswith("$") for key in record)


def facts_of_file(path: Path) -> Fields:
    """A session has only a hash of its folder, and a sub-agent's does not name the session that started it."""
    facts = Fields()
    if path.parent.parent.name == "chats":
        facts["session_id"], path = path.parent.name, path.parent
    if path.parent.name == "chats":
        with suppress(OSError, UnicodeError):
            facts["project"] = (path.parent.parent / ".project_root").read_text("utf-8").strip()
    return facts


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    header, events = Fields(), set[Event]()
    # The ids of the calls so far, and of those that the history still has.
    counted, in_history = set[str](), set[str]()
    for place, record in records:
        if "project_hash" in record:
            header, events, in_history = {key: record[key] for key in record.keys() - {"messages"}}, set(), set()
        elif "$rewind_to" in record:
            events, in_history = {*events, Event.REWIND}, set()
        messages = [record]
        if (history := mapping(record.get("$set", record)).get("messages")) is not None:
            messages = objects(history, "messages")
            if not in_history <= (kept := {str(message.get("id")) for message in messages}):
                events.add(Event.COMPACTION)
            in_history &= kept
        for message in messages:
            tokens, name = mapping(message.get("tokens")), str(message.get("id") or message.get("timestamp"))
            prompt, cached = counts_in(tokens, "input", "cached")
            if name in counted or not prompt:
                continue
            counted.add(name)
            in_history.add(name)
            facts = {"model": message.get("model"), "timestamp": message.get("timestamp")}
            facts |= {"session_id": header.get("session_id"), "project": header.get("project_hash")}
            output = sum(count_in(tokens, key) or 0 for key in ("output", "thoughts"))
            yield ModelCall(
                place.line,
                facts=facts,
                usage=Usage(prompt, cached, output),
                caveats=(_LACKS,),
                thread=label(header.get("session_id"), "sessionId") if header.get("kind") == "subagent" else None,
                events=in_order(events),
                id=(name, str(message.get("timestamp"))),
                source=header,
            )
            events = set()
