"""Codex's rollouts. They have each call's usage, but no tools, and its reasoning only encrypted."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from inspector.logs.envelopes.call import Entry, Logged, ModelCall
from inspector.logs.fields import Fields, mapping
from inspector.logs.formats.usage import Usage, count_in
from inspector.logs.request import Caveat, Event

_LACKS = Caveat("Codex logs neither its tools nor its reasoning.", partial=True)
_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_COUNTS = ("input_tokens", "cached_input_tokens", "output_tokens")
# Codex writes these into the prompt, or sends them with it.
_SETTINGS = ("effort", "approval_policy", "sandbox_policy", "cwd")


def matches(record: Fields) -> bool:
    return record.get("type") in _LINES and is_other_line(record)


def is_other_line(record: Fields) -> bool:
    return "type" in record and "payload" in record and "timestamp" in record


def read(records: Iterable[Logged]) -> Iterator[Entry]:
    # Some rollouts have no usage. A call is then a run of items that the model wrote.
    has_usage, uncounted = False, list[ModelCall]()
    meta, context, totals, events = Fields(), Fields(), (0, 0, 0), list[Event]()
    in_reply, last_written = False, ""
    for place, record in records:
        payload, kind = mapping(record.get("payload")), record.get("type")
        facts = {"model": context.get("model"), "timestamp": record.get("timestamp"), "session_id": meta.get("id")}
        facts |= {"release": meta.get("cli_version"), "project": meta.get("cwd") or context.get("cwd")}
        call = ModelCall(place.line, facts=facts, caveats=(_LACKS,), source=meta)
        if kind == "session_meta":
            meta, totals = payload, totals if payload.get("id") == meta.get("id") else (0, 0, 0)
        elif kind == "turn_context":
            if context and any(context.get(key) != payload.get(key) for key in _SETTINGS):
                events.append(Event.NEW_SETTINGS)
            context = payload
        elif kind == "compacted" or payload.get("type") == "context_compacted":
            events.append(Event.COMPACTION)
        elif payload.get("type") == "thread_rolled_back":
            events.append(Event.REWIND)
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            was_in_reply, in_reply = in_reply, _is_from_model(payload)
            last_written = str(payload) if in_reply else last_written
            if in_reply and not was_in_reply and not has_usage:
                uncounted.append(call)
        elif payload.get("type") == "token_count" and (info := mapping(payload.get("info"))):
            # Older versions repeat each event, so a call shows as a change of the running totals.
            before, totals = totals, _counts(info.get("total_token_usage"))
            since = (now - then for now, then in zip(totals, before, strict=True))
            usage = Usage(*(_counts(info["last_token_usage"]) if "last_token_usage" in info else since))
            if (totals != before or "total_token_usage" not in info) and (usage.prompt or 0) > 0:
                # A fork copies its past under a new id and new times. What the model wrote stays the same.
                key = hash(last_written or str(meta.get("id"))), totals
                yield replace(call, usage=usage, events=tuple(dict.fromkeys(events)), id=key)
                has_usage, events = True, []
    if not has_usage:
        yield from uncounted


def _counts(usage: object) -> tuple[int, int, int]:
    prompt, cached, output = (count_in(mapping(usage), key) or 0 for key in _COUNTS)
    return prompt, cached, output


def _is_from_model(item: Fields) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")
