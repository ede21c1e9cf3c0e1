"""Trajectories in Harbor's Agent Trajectory Interchange Format.

Their steps tell what happened, and not what was sent: some reached no model, and many agents leave out their system
prompt. So no prompt is rebuilt.
"""

from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged, ModelCall, in_order
from inspector.logs.fields import Fields, at_path, label, mapping, objects
from inspector.logs.formats.usage import Usage, count_in, usage_of
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("An ATIF trajectory does not have the prompts as they were sent.", partial=True)
_NONE_CACHED = Caveat("No step has a cached count. That is read as 0, but the agent may not log it.", estimate=False)


def matches(record: Fields) -> bool:
    return str(record.get("schema_version")).startswith("ATIF") and "steps" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        yield from _calls(place.line, record, record.get("session_id") or f"{place}", f"{place}")


def _calls(line: int, trajectory: Fields, session: object, thread: str) -> Iterator[Entry]:
    """Each trajectory is a thread, as many files may have one session's id."""
    agent, steps = mapping(trajectory.get("agent")), objects(trajectory.get("steps"), "steps")
    has_cached = any(at_path(step, "metrics.cached_tokens") is not None for step in steps)
    events, last_effort = set[Event](), None
    for step in steps:
        extra, effort = mapping(step.get("extra")), step.get("reasoning_effort")
        if "context_management" in extra:
            events.add(Event.COMPACTION)
        if step.get("is_copied_context") or not (usage := _usage(mapping(step.get("metrics")))).prompt:
            continue
        if last_effort not in (None, effort):
            events.add(Event.NEW_SETTINGS)
        facts = {"model": step.get("model_name") or agent.get("model_name"), "timestamp": step.get("timestamp")}
        facts |= {"session_id": session, "release": agent.get("version"), "project": extra.get("cwd")}
        yield ModelCall(
            line,
            facts=facts,
            usage=usage,
            caveats=(_LACKS,) if has_cached else (_LACKS, _NONE_CACHED),
            thread=label(extra.get("agent_id") or "sub-agent", "agent_id") if extra.get("is_sidechain") else thread,
            events=in_order(events),
            source=extra,
        )
        events, last_effort = set(), effort
    for number, inner in enumerate(objects(trajectory.get("subagent_trajectories", []), "subagent_trajectories"), 1):
        yield from _calls(line, inner, session, f"{thread} sub-agent {number}")


def _usage(metrics: Fields) -> Usage:
    """What a cache wrote is under `extra`, in the provider's words."""
    more = usage_of({"usage": metrics.get("extra")})
    prompt, cached, output = (count_in(metrics, f"{kind}_tokens") for kind in ("prompt", "cached", "completion"))
    return Usage(prompt, cached or more.cached or 0, output, written=more.written, written_long=more.written_long)
