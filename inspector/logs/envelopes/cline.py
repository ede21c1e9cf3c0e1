"""The `ui_messages.json` of a Cline task: what its chat showed, with an event for each call."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver, counts_in, in_order
from inspector.logs.fields import Fields, mapping
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("Cline logs neither its system prompt nor its tools.", partial=True)
# A task's first message tells the model this.
_FOLDER = re.compile(r"^# Current (?:Working|Workspace) Directory \((.+)\) Files$", re.MULTILINE)


def matches(record: Fields) -> bool:
    return "ts" in record and record.get("type") in ("say", "ask") and record["type"] in record


def facts_of_file(path: Path) -> Fields:
    return {"session_id": path.parent.name} if path.parent.parent.name == "tasks" else {}


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    task = folder = last_mode = last_deleted = None
    events = set[Event]()
    for place, record in records:
        task = task or record.get("ts")
        if record.get("say") == "deleted_api_reqs":
            events.add(Event.REWIND)
        elif record.get("say") == "condense_context":
            events.add(Event.COMPACTION)
        if record.get("say") != "api_req_started":
            continue
        call, model = mapping(record.get("text")), mapping(record.get("model_info"))
        if not folder and (found := _FOLDER.search(str(call.get("request")))):
            folder = found[1]
        if not (usage := _usage(call)).prompt:
            yield PassedOver.FAILED if "cancel_reason" in call else PassedOver.UNSERVED
            continue
        deleted, mode = record.get("conversation_history_deleted_range"), model.get("mode")
        if deleted and deleted != last_deleted:
            events.add(Event.COMPACTION)
        if last_mode and mode != last_mode:
            events.add(Event.NEW_SETTINGS)
        facts = {"model": model.get("model_id"), "timestamp": record.get("ts"), "session_id": task, "project": folder}
        key = str(record.get("ts")), usage.prompt, usage.output
        yield ModelCall(
            place.line, facts=facts, usage=usage, caveats=(_LACKS,), events=in_order(events), id=key, source=model
        )
        last_deleted, last_mode, events = deleted, mode, set()


def _usage(call: Fields) -> Usage:
    given, read, written = counts_in(call, "tokens_in", "cache_reads", "cache_writes")
    # Roo Code, a fork with the same file, names the protocol and counts the whole prompt.
    is_whole = "api_protocol" in call and given >= read + written
    return Usage(given if is_whole else given + read + written, read, count_in(call, "tokens_out"), written=written)
