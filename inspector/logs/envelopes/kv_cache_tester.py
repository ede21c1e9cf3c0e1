"""The traces of kv-cache-tester: one conversation, with an id for each full block."""

from collections.abc import Iterable, Iterator

from inspector.logs import times
from inspector.logs.envelopes.call import Entry, Logged, ModelCall
from inspector.logs.fields import Fields, label, objects
from inspector.logs.formats.usage import Usage, count_in


def matches(record: Fields) -> bool:
    return isinstance(record.get("requests"), list) and "block_size" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for logged in records:
        yield from _calls(logged, logged.record, 0.0)


def _calls(logged: Logged, agent: Fields, start: float) -> Iterator[ModelCall]:
    place, trace = logged
    for request in objects(agent.get("requests") or [], "requests"):
        time = start + (times.seconds(request.get("t")) or 0)
        if request.get("type") == "subagent":
            yield from _calls(logged, request, time)
            continue
        ids = request.get("hash_ids", [])
        if trace.get("hash_id_scope") != "global" and isinstance(ids, list):
            # Each file counts from 1, and equal ids of two files are different text.
            ids = [f"{given} of {place}" for given in ids]
        seconds = times.seconds(request.get("api_time"))
        facts = {
            "model": request.get("model"),
            "timestamp": time,
            "duration_ms": seconds and seconds * 1000,
            "session_id": f"{trace.get('id', place)}",
        }
        yield ModelCall(
            place.line,
            {"hash_ids": ids, "input_length": request.get("in")},
            facts=facts,
            usage=Usage(count_in(request, "in"), None, count_in(request, "out")),
            thread=label(agent.get("agent_id"), "agent_id"),
            source={**trace, **request},
            block_size=count_in(trace, "block_size"),
        )
