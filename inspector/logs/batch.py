"""Turns a run of records into a batch of requests, for `reader`. It needs no earlier record, so a worker can do it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat
from inspector.logs.envelopes.call import Call
from inspector.logs.envelopes.table import may_be_in_envelope
from inspector.logs.errors import UnknownShape
from inspector.logs.fields import whole_number
from inspector.logs.files.pieces import Piece
from inspector.logs.files.stream import TOO_LARGE, Record
from inspector.logs.profile import LogProfile
from inspector.logs.records import ReadOptions, read_call, read_plain
from inspector.logs.request import CACHE_CLEARED, PROXY_LOG, Missing, Place, Request
from inspector.logs.server_facts import SERVER, ServerFacts, facts_in
from inspector.logs.sharing import Sharing
from inspector.logs.truncation import CUT, is_cut
from inspector.runtime.spool import packed

# So many records of an unknown shape are kept, to try a `--field` on.
MOST_UNKNOWN = 20


class Read(Struct, frozen=True, gc=False):
    """What became of one request of a record."""

    line: int
    # One is set: its format's name, or why it is skipped.
    format: str | None
    problem: str | None
    # The number that the proxy gave it, and whether the proxy saw the cache cleared before it.
    logged: int | None
    cleared: bool
    # The request itself, if it has no prompt. The others are in the batch's pack.
    promptless: Request | None = None


@dataclass(slots=True)
class Batch:
    reads: list[Read] = field(default_factory=list)
    # The requests that have a prompt, packed.
    data: bytes = b""
    profile: LogProfile = field(default_factory=LogProfile)
    servers: dict[ServerFacts, None] = field(default_factory=dict)
    # Records in which no prompt was found.
    unknown: list[Any] = field(default_factory=list)
    # Whether anything in it was a request, if only a bad one.
    is_log: bool = False


def read_piece(file: str, options: ReadOptions, piece: Piece) -> Batch | None:
    """None if it has an export's records, which have to be read with the rest of their file."""
    maker = BatchMaker(file, options)
    for record in piece.records():
        if options.has_envelopes and may_be_in_envelope(record.value):
            return None
        maker.add(record, None)
    return maker.take()


class BatchMaker:
    def __init__(self, file: str, options: ReadOptions) -> None:
        self._file, self._options = file, options
        self._batch, self._requests = Batch(), list[Request]()

    def __len__(self) -> int:
        return len(self._batch.reads)

    def take(self) -> Batch:
        # Strings are interned, so the pack holds each only once. Equal tools and parts must first become one object.
        batch, requests = self._batch, self._requests
        requests = Sharing().of_all(requests) if any(map(_has_nested_parts, requests)) else requests
        self._batch, self._requests = Batch(), []
        # A message that several turns share is looked at once.
        whole = set[int]()
        requests = [replace(one, caveats=(*one.caveats, CUT)) if is_cut(one, whole) else one for one in requests]
        batch.data, batch.profile = packed(requests), LogProfile.of(requests)
        return batch

    def add(self, entry: Record | Call, name: str | None) -> None:
        """`name` is that of its envelope or kind of file, if the report should give that as its format."""
        results: Iterable[tuple[str, Request] | RequestError]
        batch, logged, cleared = self._batch, None, False
        if isinstance(entry, Call):
            results = read_call(entry, str(name), self._options)
        elif entry.problem:
            # A broken file among others is reported. But settings in .json files often have comments.
            results = [RequestError(entry.problem)]
            batch.is_log |= entry.problem == TOO_LARGE or not self._file.endswith(".json")
        else:
            results = read_plain(entry.value, self._options)
            if isinstance(entry.value, dict) and PROXY_LOG in entry.value:
                logged, cleared = whole_number(entry.value.get("index")), entry.value.get(CACHE_CLEARED) is True
                batch.servers.update({facts: None} if (facts := facts_in(entry.value.get(SERVER))) else {})
        place = Place(self._file, entry.line)
        for at, result in enumerate(results):
            if isinstance(entry, Record) and not entry.problem:
                self._note_shape(entry.value, result)
            number, follows_clear = None if logged is None else logged + at, cleared and not at
            if isinstance(result, RequestError):
                batch.reads.append(Read(entry.line, None, str(result), number, follows_clear))
                continue
            format_name, request = result
            request = replace(request, place=place)
            promptless = request if isinstance(request.prompt, Missing) else None
            batch.reads.append(Read(entry.line, name or format_name, None, number, follows_clear, promptless))
            if promptless is None:
                self._requests.append(request)

    def _note_shape(self, value: object, result: tuple[str, Request] | RequestError) -> None:
        # A list of strings is prompts when the user names its file, and more likely something else in a folder.
        self._batch.is_log |= isinstance(value, dict) and not isinstance(result, UnknownShape)
        lacks_prompt = (
            isinstance(result[1].prompt, Missing) if isinstance(result, tuple) else isinstance(result, UnknownShape)
        )
        if lacks_prompt and len(self._batch.unknown) < MOST_UNKNOWN:
            self._batch.unknown.append(value)


def _has_nested_parts(request: Request) -> bool:
    """Whether it has tools, or content in parts. Only the last message is looked at, for speed."""
    chat = request.prompt
    return isinstance(chat, Chat) and (
        bool(chat.tools) or not all(type(m.get("content")) is str for m in chat.messages[-1:])
    )
