"""Codex's rollouts. They have each call's usage, but no tools, and its reasoning only encrypted."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from inspector.logs.envelopes.call import Entry, LineReader, ModelCall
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


class Reader(LineReader):
    def __init__(self) -> None:
        self._meta, self._context, self._totals, self._events = Fields(), Fields(), (0, 0, 0), list[Event]()
        # Some rollouts have no usage. A call is then a run of items that the model wrote.
        self._has_usage, self._uncounted = False, list[ModelCall]()
        self._in_reply, self._last_written = False, Fields()

    def take(self, line: int, record: Fields) -> Iterator[Entry]:
        payload, kind = mapping(record.get("payload")), record.get("type")
        if kind == "session_meta":
            if payload.get("id") != self._meta.get("id"):
                self._totals = 0, 0, 0
            self._meta = payload
        elif kind == "turn_context":
            if self._context and any(self._context.get(key) != payload.get(key) for key in _SETTINGS):
                self._events.append(Event.NEW_SETTINGS)
            self._context = payload
        elif kind == "compacted" or payload.get("type") == "context_compacted":
            self._events.append(Event.COMPACTION)
        elif payload.get("type") == "thread_rolled_back":
            self._events.append(Event.REWIND)
        elif kind == "response_item" and payload.get("type") != "ghost_snapshot":
            was_in_reply, self._in_reply = self._in_reply, _is_from_model(payload)
            if self._in_reply:
                self._last_written = payload
                if not (was_in_reply or self._has_usage):
                    self._uncounted.append(self._call(line, record))
        elif payload.get("type") == "token_count" and (usage := self._new_usage(mapping(payload.get("info")))):
            # A fork copies its past under a new id and new times. What the model wrote stays the same.
            key = hash(str(self._last_written or self._meta.get("id"))), self._totals
            events, self._has_usage, self._events = tuple(dict.fromkeys(self._events)), True, []
            yield replace(self._call(line, record), usage=usage, events=events, id=key)

    def end(self) -> Iterable[Entry]:
        return () if self._has_usage else self._uncounted

    def _new_usage(self, info: Fields) -> Usage | None:
        """Older versions repeat each event, so a call shows as a change of the running totals."""
        if not info:
            return None
        before, self._totals = self._totals, _counts(info.get("total_token_usage"))
        since = (now - then for now, then in zip(self._totals, before, strict=True))
        usage = Usage(*(_counts(info["last_token_usage"]) if "last_token_usage" in info else since))
        is_new = self._totals != before or "total_token_usage" not in info
        return usage if is_new and (usage.prompt or 0) > 0 else None

    def _call(self, line: int, record: Fields) -> ModelCall:
        meta, context = self._meta, self._context
        facts = {"model": context.get("model"), "timestamp": record.get("timestamp"), "session_id": meta.get("id")}
        facts |= {"release": meta.get("cli_version"), "project": meta.get("cwd") or context.get("cwd")}
        return ModelCall(line, facts=facts, caveats=(_LACKS,), source=meta)


def _counts(usage: object) -> tuple[int, int, int]:
    prompt, cached, output = (count_in(mapping(usage), key) or 0 for key in _COUNTS)
    return prompt, cached, output


def _is_from_model(item: Fields) -> bool:
    kind = str(item.get("type"))
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")
