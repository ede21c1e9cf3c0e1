"""opencode's sessions, as `opencode export` writes them. `files/opencode_store.py` gives its database that shape."""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, PassedOver, counts_in, in_order
from inspector.logs.fields import Fields, at_path, label, mapping, objects
from inspector.logs.formats.content import role_of
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("opencode logs neither its system prompt nor its tools.", partial=True)


def matches(record: Fields) -> bool:
    return isinstance(record.get("messages"), list) and str(at_path(record, "info.id")).startswith("ses")


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        yield from _calls(place.line, mapping(record.get("info")), objects(record.get("messages"), "messages"))


def _calls(line: int, session: Fields, messages: list[Fields]) -> Iterator[Entry]:
    # A sub-agent has a session of its own, under the one that started it.
    thread = label(session.get("id"), "info.id") if session.get("parent_id") else None
    of_session = {"session_id": session.get("parent_id") or session.get("id"), "project": session.get("directory")}
    last_settings, was_summary = None, False
    for message in (mapping(listed.get("info")) for listed in messages):
        if role_of(message) != "assistant":
            continue
        tokens, time = mapping(message.get("tokens")), at_path(message, "time.created")
        read, written = counts_in(mapping(tokens.get("cache")), "read", "write")
        [plain], output = counts_in(tokens, "input"), sum(count_in(tokens, key) or 0 for key in ("output", "reasoning"))
        if not (prompt := plain + read + written):
            # It has not ended yet, or is a shell command of the user's.
            yield PassedOver.FAILED if "error" in message else PassedOver.UNSERVED
            continue
        # The call that writes a summary has a prompt of its own, and so has the call after it.
        is_summary = message.get("summary") is True
        events = {Event.COMPACTION} if is_summary or was_summary else set()
        if not is_summary:
            settings = message.get("agent") or message.get("mode"), message.get("variant") or "default"
            if last_settings not in (None, settings):
                events.add(Event.NEW_SETTINGS)
            last_settings = settings
        was_summary = is_summary
        yield ModelCall(
            line,
            facts={**of_session, "model": message.get("model_id"), "timestamp": time},
            usage=Usage(prompt, read, output, written=written),
            caveats=(_LACKS,),
            thread=thread,
            events=in_order(events),
            # A fork copies its past under new ids, with the old times.
            id=(str(time or message.get("id")), prompt, read, output),
            source=message,
        )
