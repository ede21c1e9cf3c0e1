"""SWE-agent's trajectories."""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, FileTotal, Logged, ModelCall
from inspector.logs.fields import Fields, at_path, mapping, objects
from inspector.logs.formats.usage import count_in
from inspector.logs.request import Caveat

_PROCESSED = Caveat("A history processor shortened these prompts, and the trajectory lacks the result.", partial=True)
_NO_TOOLS = Caveat("A SWE-agent trajectory has no tool definitions, so they are not counted.")
# These change no text.
_HARMLESS = ("default", "cache_control")


def matches(record: Fields) -> bool:
    return isinstance(record.get("history"), list) and isinstance(record.get("trajectory"), list)


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        history, steps = objects(record.get("history"), "history"), objects(record.get("trajectory"), "trajectory")
        stats, agent = mapping(at_path(record, "info.model_stats")), mapping(at_path(record, "replay_config.agent"))
        processors = objects(agent.get("history_processors") or [], "history_processors")
        is_processed = any(processor.get("type") not in _HARMLESS for processor in processors)
        turns = [at for at, turn in enumerate(history) if turn.get("role") == "assistant" and not turn.get("is_demo")]
        caveats = (_NO_TOOLS,) if any(turn.get("tool_calls") for turn in history) else ()
        facts = {"model": at_path(agent, "model.name"), "session_id": f"{place}"}
        # At its cost limit the agent writes a last turn itself.
        for number, at in enumerate(turns[: count_in(stats, "api_calls") or None]):
            sent = _sent(steps, number)
            body = {"messages": list(map(_message, objects(sent, "messages") if sent else history[:at]))}
            lacks = (_PROCESSED,) if is_processed and number and not sent else ()
            response = {"message": _message(history[at])}
            yield ModelCall(place.line, body, response, "openai", facts, caveats=caveats + lacks, source=record)
        yield FileTotal(count_in(stats, "tokens_sent") or 0)


def _sent(steps: list[Fields], number: int) -> object:
    """`history` is from before any processing. A step's `query` is what it sent; its `messages`, what the next did."""
    query = steps[number].get("query") if number < len(steps) else None
    if query and query != [{}]:
        return query
    return steps[number - 1].get("messages") if 0 < number <= len(steps) else None


def _message(given: Fields) -> Fields:
    kept: Fields = {key: given[key] for key in ("role", "content", "tool_calls") if key in given}
    return {"content": "", **kept, "tool_call_id": at_path(given, "tool_call_ids[0]")}
