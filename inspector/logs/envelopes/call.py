"""What an envelope finds, and how that becomes requests in whichever dialect it has."""

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Iterable
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.fields import Fields, fields, label, whole_number
from inspector.logs.formats import providers
from inspector.logs.formats.metadata import with_metadata, without_stub_usage
from inspector.logs.formats.table import read_record, with_missing_prompt_noted
from inspector.logs.formats.usage import NO_PROMPT, Usage, with_tier
from inspector.logs.request import Caveat, Event, Missing, Place, Request


class Logged(NamedTuple):
    """A record of an export."""

    place: Place
    record: Fields


class PassedOver(StrEnum):
    """What reached no model's cache. Each is a noun for a report to count."""

    FAILED = "failed call"
    NO_GENERATION = "embedding or counting call"
    OTHER_TRAFFIC = "unrelated HTTP request"
    GATEWAY_HIT = "gateway cache hit"
    UNSERVED = "unserved request"
    REPEATED = "repeated call"
    EARLIER = "earlier call"


class ModelCall(Struct, frozen=True):
    line: int
    # The body, or None where the log lacks it.
    request: Any = None
    response: Any = None
    # Where a URL tells it.
    dialect: str | None = None
    # Fields as a plain record has them, such as `model`, `timestamp`, `duration_ms` and `session_id`; and `project`.
    facts: Fields = field(default_factory=dict)
    # For what the response does not say.
    usage: Usage = Usage()
    caveats: tuple[Caveat, ...] = ()
    thread: str | None = None
    events: tuple[Event, ...] = ()
    # Exports overlap, and resumed sessions copy their past. Calls with the same id are read once.
    id: Hashable = None
    # The id of the call that it goes on from, where the log tells. A conversation can branch.
    follows: Hashable = None
    # Where `--tenant-field` looks.
    source: Any = None
    # Those of an HTTP exchange. They hold keys, so only `with_other_fields` reads them.
    headers: Fields = field(default_factory=dict)
    # The tokens that one of its hash ids stands for.
    block_size: int | None = None


class FileTotal(Struct, frozen=True):
    """The provider's count for a whole file, where the log has none for each call."""

    prompt_tokens: int


Entry = ModelCall | PassedOver | FileTotal


class LineReader(ABC):
    """Reads one file of a log that grows a line at a time, so that the file can also be followed."""

    @abstractmethod
    def take(self, line: int, record: Fields) -> Iterable[Entry]:
        """The entries that are complete with this line. It may raise RequestError, which costs only this line."""

    def pause(self) -> Iterable[Entry]:
        """The file has no more lines for now. These entries are known well enough to be shown."""
        return ()

    def end(self) -> Iterable[Entry]:
        return self.pause()


def counts_in(usage: Fields, *keys: str) -> list[int]:
    """0 for one that is left out. Raises RequestError, as a bad count among those that add up would go unseen."""
    counts = [whole_number(usage.get(key, 0)) for key in keys]
    if None in counts:
        raise RequestError(f"A call's count of tokens is no whole number: {keys[counts.index(None)]}.")
    return [count or 0 for count in counts]


def in_order(events: Container[Event]) -> tuple[Event, ...]:
    return tuple(event for event in Event if event in events)


def requests_of(call: ModelCall) -> list[Request]:
    """Raises RequestError."""
    if call.request is None:
        requests = [Request(Missing(), caveats=() if any(c.partial for c in call.caveats) else (NO_PROMPT,))]
    else:
        requests = read_record(call.request, call.dialect, is_request=True)[1]
    facts = fields({**call.facts, "response": call.response}, "The call")
    # The envelope saw when a call came, and in which session. Such fields in a body are whatever the client wrote.
    unset = {name: None for name, key in (("time", "timestamp"), ("session", "session_id")) if facts.get(key)}
    requests = with_metadata([replace(request, **unset) for request in requests], facts)
    return [_completed(request, call, call.usage if len(requests) == 1 else Usage()) for request in requests]


def _completed(request: Request, call: ModelCall, usage: Usage) -> Request:
    cached, written = request.reported_cached_tokens, request.reported_written_tokens
    prompt = request.reported_prompt_tokens or usage.prompt
    completed = replace(
        request,
        call_id=request.call_id or (None if call.id is None else ("export", str(call.id))),
        follows=None if call.follows is None else str(call.follows),
        thread=call.thread,
        project=label(call.facts.get("project"), "The working folder"),
        events=call.events,
        reported_prompt_tokens=prompt,
        reported_cached_tokens=usage.cached if cached is None else cached,
        reported_written_tokens=usage.written if written is None else written,
        reported_long_tokens=request.reported_long_tokens or usage.written_long,
        miss_reason=request.miss_reason or usage.miss_reason,
        extra_passes=request.extra_passes or usage.extra_passes,
        # An export has the provider's counts, and often no more of its reply.
        provider=request.provider or (providers.by_name(request.model) if usage.prompt else None),
        omits_zero=bool(prompt) and (request.omits_zero or usage.omits_zero),
        output_length=request.output_length or usage.output,
        caveats=(*request.caveats, *call.caveats),
    )
    return without_stub_usage(with_missing_prompt_noted(with_tier(completed, usage.tier)))
