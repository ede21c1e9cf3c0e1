"""Claude Code's sessions. They have each reply's usage, and never the system prompt or the tools.

Prompts rebuilt from them would always look append-only, and hit far more than they did. So none is rebuilt.
"""

import re

from msgspec.structs import replace

from inspector.logs.envelopes.call import Entry, LineReader, ModelCall, in_order
from inspector.logs.fields import Fields, label, mapping
from inspector.logs.formats.table import PROMPT_KEYS
from inspector.logs.formats.usage import usage_of
from inspector.logs.request import Caveat, Event

LACKS = Caveat("Claude Code logs neither its system prompt nor its tools.", partial=True)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A reply takes a line for each of its blocks, and the last has the final counts. Sub-agents' lines may come between
# them, so a call is held until this many others have begun.
_HELD = 100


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


class Reader(LineReader):
    def __init__(self) -> None:
        # By a line's uuid: the conversation that it is in, and the last call that it follows.
        self._chains: dict[str, tuple[str | None, str | None]] = {}
        # By conversation: its last call, that call's client version, and what has happened since.
        self._last: dict[object, tuple[str, object]] = {}
        self._events: dict[object, set[Event]] = {}
        # The ids of all calls; and the latest calls, each with its last message that has counts.
        self._seen: set[str] = set()
        self._held: dict[str, tuple[ModelCall, Fields]] = {}

    def take(self, line: int, record: Fields) -> list[Entry]:
        self._link(line, record)
        if record.get("type") == "progress" and (inner := _subagents_line(record)):
            self._link(line, inner)
        return [self._release(next(iter(self._held)))] if len(self._held) > _HELD else []

    def pause(self) -> list[Entry]:
        """The input counts on a reply's first line are nearly always final. A gateway may send them only last."""
        return [self._release(name) for name, (_, message) in list(self._held.items()) if message]

    def end(self) -> list[Entry]:
        return list(map(self._release, list(self._held)))

    def _release(self, name: str) -> ModelCall:
        call, message = self._held.pop(name)
        return replace(call, usage=usage_of(message))

    def _link(self, line: int, record: Fields) -> None:
        kind, uuid = record.get("type"), str(record.get("uuid", line))
        root = uuid if record.get("is_sidechain") else None, None
        thread, follows = self._chains.get(str(record.get("parent_uuid")), root)
        # A progress line names the tool or hook that it reports on, and is still a link in its own chain.
        tool_use = None if kind == "progress" else record.get("parent_tool_use_id")
        if agent := record.get("agent_id") or tool_use:
            thread = label(agent, "agentId")
        if str(record.get("subtype")).endswith("compact_boundary") or record.get("is_compact_summary"):
            self._events.setdefault((str(record.get("session_id")), thread), set()).add(Event.COMPACTION)
        # The client writes replies of its own, as for an error.
        if kind != "assistant" or (message := mapping(record.get("message"))).get("model") == "<synthetic>":
            self._chains[uuid] = thread, follows
            return
        name = str(message.get("id") or record.get("request_id") or uuid)
        self._chains[uuid] = thread, name
        if name not in self._seen:
            self._seen.add(name)
            facts = {key: record.get(key) for key in ("timestamp", "session_id", "version")}
            facts |= {"model": message.get("model"), "project": record.get("cwd")}
            events = self._events_before(name, (str(record.get("session_id")), thread), follows, record.get("version"))
            call = ModelCall(line, facts=facts, caveats=(LACKS,), thread=thread, events=events, id=name, source=record)
            self._held[name] = replace(call, follows=follows), {}
        if name in self._held and _has_counts(message):
            call, earlier = self._held[name]
            self._held[name] = call, earlier | message

    def _events_before(
        self, name: str, conversation: object, follows: str | None, version: object
    ) -> tuple[Event, ...]:
        events = self._events.pop(conversation, set())
        previous, its_version = self._last.get(conversation, (follows, version))
        self._last[conversation] = name, version
        if follows not in (None, previous) and not events:
            events.add(Event.REWIND)
        if its_version != version:
            events.add(Event.NEW_VERSION)
        return in_order(events) if events else ()


def _has_counts(message: Fields) -> bool:
    usage = message.get("usage")
    # The first test is only quicker, and holds for nearly every line.
    return bool((isinstance(usage, dict) and usage.get("input_tokens")) or usage_of(message).prompt)


def _subagents_line(progress: Fields) -> Fields | None:
    """The reply of a sub-agent that a progress line holds, as the sub-agent's own file has it."""
    data = mapping(progress.get("data"))
    if (inner := mapping(data.get("message"))).get("type") != "assistant":
        return None
    shared = {key: progress.get(key) for key in ("session_id", "version", "cwd", "timestamp")}
    agent = data.get("agent_id") or progress.get("parent_tool_use_id")
    return {**shared, "is_sidechain": True, "agent_id": agent, **inner}
