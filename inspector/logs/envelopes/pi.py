"""pi's sessions. Their entries form a tree, and have each reply's usage, but no system prompt or tools."""

from collections.abc import Hashable, Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver, counts_in, in_order
from inspector.logs.fields import Fields, mapping
from inspector.logs.formats.content import role_of
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("pi logs neither its system prompt nor its tools.", partial=True)


def matches(record: Fields) -> bool:
    if record.get("type") == "session":
        return {"id", "timestamp", "cwd"} <= record.keys()
    return record.get("type") == "message" and "cache_read" in mapping(mapping(record.get("message")).get("usage"))


def is_other_line(record: Fields) -> bool:
    return isinstance(record.get("type"), str) and "timestamp" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    header, events = Fields(), set[Event]()
    # By an entry's id, the last call on its branch.
    follows: dict[str, Hashable] = {}
    last_call: Hashable = None
    level = last_level = None
    for place, record in records:
        kind, message, name = record.get("type"), mapping(record.get("message")), str(record.get("id"))
        # The first version's entries have no ids, and do not branch.
        follows[name] = follows.get(str(record.get("parent_id"))) if "id" in record else last_call
        if kind == "session":
            header, last_call, events = record, None, set()
        elif kind == "compaction":
            events.add(Event.COMPACTION)
        elif kind == "thinking_level_change":
            level = record.get("thinking_level")
        if kind != "message" or role_of(message) != "assistant":
            continue
        usage = _usage(mapping(message.get("usage")))
        if not usage.prompt and message.get("stop_reason") in ("error", "aborted"):
            yield PassedOver.FAILED
            continue
        if last_call and follows[name] != last_call:
            events.add(Event.REWIND)
        if last_call and level != last_level:
            events.add(Event.NEW_SETTINGS)
        # The message has the time at which the call began, and its entry that of the reply's end.
        facts = {"model": message.get("model"), "timestamp": message.get("timestamp") or record.get("timestamp")}
        facts |= {"session_id": header.get("id"), "project": header.get("cwd")}
        # A fork copies its past. An entry's id is too short to tell it alone.
        call_id = name, str(record.get("timestamp"))
        yield ModelCall(
            place.line,
            facts=facts,
            usage=usage,
            caveats=(_LACKS,),
            events=in_order(events),
            id=call_id,
            follows=follows[name],
            source=header,
        )
        last_call = follows[name] = call_id
        last_level, events = level, set()


def _usage(counts: Fields) -> Usage:
    plain, read, written = counts_in(counts, "input", "cache_read", "cache_write")
    if not (prompt := plain + read + written):
        return Usage()
    long = count_in(counts, "cache_write1h", "cache_write_1h")
    return Usage(prompt, read, count_in(counts, "output"), written=written, written_long=long)
