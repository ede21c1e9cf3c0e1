"""mini-swe-agent's trajectories. It only ever appends, so a call's prompt is all the messages before its reply."""

import re
from collections.abc import Iterable, Iterator

from inspector.logs.envelopes.call import Entry, Logged, ModelCall
from inspector.logs.fields import Fields, at_path, mapping, objects
from inspector.logs.formats.content import role_of
from inspector.logs.request import Caveat

_NO_TOOLS = Caveat("A mini-swe-agent trajectory has no tool definitions, so they are not counted.")
_SUBMITS = re.compile("COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT|MINI_SWE_AGENT_FINAL_OUTPUT")
_SENT = ("role", "content", "tool_calls", "tool_call_id")


def matches(record: Fields) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent")


def as_record(value: object) -> object:
    """The first versions saved only the list of messages. It would pass for one request, but for how it ends."""
    if isinstance(value, list) and at_path(value, "[-2].role") == "assistant":
        last_reply = str(at_path(value, "[-2].content"))
        if _SUBMITS.search(last_reply):
            return {"trajectory_format": "mini-swe-agent", "messages": value}
    return value


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    for place, record in records:
        messages, info = objects(record.get("messages"), "messages"), mapping(record.get("info"))
        sent = [{key: message[key] for key in _SENT if key in message} for message in messages]
        caveats = (_NO_TOOLS,) if any(message.get("tool_calls") for message in messages) else ()
        for at, message in enumerate(messages):
            extra = mapping(message.get("extra"))
            if message.get("object") == "response":
                # With the Responses API, the reply itself is the message. Only its usage is read.
                body, reply = None, message
            elif role_of(message) == "assistant":
                body, reply = {"messages": sent[:at]}, mapping(extra.get("response")) or {"message": sent[at]}
            else:
                continue
            facts = {"model": reply.get("model") or at_path(info, "config.model.model_name"), "session_id": f"{place}"}
            facts["timestamp"] = reply.get("created") or extra.get("timestamp")
            yield ModelCall(place.line, body, reply, "openai", facts, caveats=caveats, source=info)
