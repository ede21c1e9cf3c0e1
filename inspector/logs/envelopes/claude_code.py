"""Claude Code's sessions. They have each reply's usage, and never the system prompt or the tools.

Prompts rebuilt from them would always look append-only, and hit far more than they did. So none is rebuilt.
"""

import re
from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from inspector.logs.envelopes.call import Entry, Logged, ModelCall
from inspector.logs.fields import Fields, label, mapping
from inspector.logs.formats.table import PROMPT_KEYS
from inspector.logs.formats.usage import Usage, usage_of
from inspector.logs.request import Caveat, Event
from inspector.runtime.spool import Spool

_LACKS = Caveat("Claude Code logs neither its system prompt nor its tools.", partial=True)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def matches(record: Fields) -> bool:
    """Also the lines that are no message, which a session may begin with."""
    if not is_other_line(record):
        return False
    if record["type"] in ("user", "assistant") and "session_id" in record:
        return "role" in mapping(record.get("message"))
    is_bookkeeping = record["type"] == "file-history-snapshot" or "leaf_uuid" in record
    return is_bookkeeping or (bool(_UUID.fullmatch(str(record.get("session_id")))) and not _has_request(record))


def is_other_line(record: Fields) -> bool:
    return isinstance(record.get("type"), str) and "messages" not in record and "request" not in record


def _has_request(record: Fields) -> bool:
    inner = (value for value in (record, *record.values()) if isinstance(value, dict))
    return any(not value.keys().isdisjoint((*PROMPT_KEYS, "text", "usage")) for value in inner)


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    # The calls are on disk, as each has its record. Their counts come on later lines, and are added at the end.
    calls, usage_by_id = Spool[ModelCall](), dict[Hashable, Usage]()
    # By a line's uuid: the conversation that it is in, and the last call that it follows.
    chains: dict[str, tuple[str | None, str | None]] = {}
    # By conversation: its last call, that call's client version, and what has happened since.
    last: dict[object, tuple[str, object]] = {}
    pending: dict[object, set[Event]] = {}
    for place, record in _with_subagents(records):
        message, uuid = mapping(record.get("message")), str(record.get("uuid", place))
        thread, follows = chains.get(
            str(record.get("parent_uuid")), (uuid if record.get("is_sidechain") else None, None)
        )
        # A progress line names the tool or hook that it reports on, and is still a link in its own chain.
        tool_use = None if record.get("type") == "progress" else record.get("parent_tool_use_id")
        thread = label(record.get("agent_id") or tool_use, "agentId") or thread
        conversation = str(record.get("session_id")), thread
        if str(record.get("subtype")).endswith("compact_boundary") or record.get("is_compact_summary"):
            pending.setdefault(conversation, set()).add(Event.COMPACTION)
        # The client writes replies of its own, as for an error.
        is_call = record.get("type") == "assistant" and message.get("model") != "<synthetic>"
        name = str(message.get("id") or record.get("request_id") or uuid)
        chains[uuid] = thread, name if is_call else follows
        if not is_call:
            continue
        if name not in usage_by_id:
            events = pending.pop(conversation, set())
            previous, version = last.get(conversation, (follows, record.get("version")))
            if follows not in (None, previous) and not events:
                events.add(Event.REWIND)
            if version != record.get("version"):
                events.add(Event.NEW_VERSION)
            last[conversation], usage_by_id[name] = (name, record.get("version")), Usage()
            facts = {key: record.get(key) for key in ("timestamp", "session_id", "version")}
            facts |= {"model": message.get("model"), "project": record.get("cwd")}
            call = ModelCall(place.line, facts=facts, caveats=(_LACKS,), thread=thread, id=name, source=record)
            calls.append(replace(call, events=tuple(event for event in Event if event in events)))
        # A reply takes a line for each of its blocks. The last has the final counts.
        if (usage := usage_of(message)).prompt:
            usage_by_id[name] = usage
    return (replace(call, usage=usage_by_id[call.id]) for call in calls)


def _with_subagents(records: Iterable[Logged]) -> Iterator[Logged]:
    """A progress line may hold a line of a sub-agent. That follows it here, as the sub-agent's own file has it."""
    for place, record in records:
        yield Logged(place, record)
        data = mapping(record.get("data")) if record.get("type") == "progress" else {}
        if (inner := mapping(data.get("message"))).get("type") == "assistant":
            shared = {key: record.get(key) for key in ("session_id", "version", "cwd", "timestamp")}
            agent = data.get("agent_id") or record.get("parent_tool_use_id")
            yield Logged(place, {**shared, "is_sidechain": True, "agent_id": agent, **inner})
