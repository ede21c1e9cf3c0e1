"""Turns a run of records into a batch of requests. It needs no earlier record, so a worker can do it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.envelopes.call import ModelCall, PassedOver
from inspector.logs.envelopes.table import may_be_in_envelope
from inspector.logs.errors import NotServed, UnknownShape
from inspector.logs.fields import whole_number
from inspector.logs.files.pieces import FilePiece
from inspector.logs.files.stream import TOO_LARGE, Record
from inspector.logs.formats.metadata import STUB_USAGE
from inspector.logs.records import ReadOptions, ReadResult, read_call, read_plain
from inspector.logs.request import CACHE_CLEARED, PROXY_LOG, Missing, Place, Request
from inspector.logs.server_facts import SERVER, ServerFacts, facts_in
from inspector.logs.store import PackedRequests
from inspector.logs.truncation import with_cuts_noted
from inspector.logs.unknown_files import unread_usage

# This many records of an unknown shape are kept, to try a `--field` on.
MOST_UNKNOWN = 20
# This many records of a batch are searched for usage that was not read.
_MOST_SEARCHED = 8


class Read(Struct, frozen=True, gc=False):
    """What became of one request of a record."""

    line: int
    # The number that the proxy gave it, and whether the proxy saw the cache cleared before it.
    proxy_index: int | None
    after_clear: bool
    # Either its format's name, or why it is skipped.
    format: str | None = None
    has_prompt: bool = False
    problem: str | None = None


@dataclass(slots=True)
class RequestBatch:
    reads: list[Read] = field(default_factory=list)
    with_prompt: PackedRequests = field(init=False)
    promptless: PackedRequests = field(init=False)
    servers: dict[ServerFacts, None] = field(default_factory=dict)
    # Records in which no prompt was found.
    unknown: list[Any] = field(default_factory=list)
    # Whether anything in it was a request, if only a bad one.
    is_log: bool = False
    is_broken: bool = False
    num_unknown: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)
    # Where a record has counts that none of its requests got.
    unread_usage: str | None = None


def read_piece(file: str, options: ReadOptions, piece: FilePiece) -> RequestBatch | None:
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
        self._batch, self._with_prompt, self._promptless = RequestBatch(), list[Request](), list[Request]()

    def __len__(self) -> int:
        return len(self._batch.reads)

    def take(self) -> RequestBatch:
        batch = self._batch
        batch.with_prompt = PackedRequests.of(with_cuts_noted(self._with_prompt))
        batch.promptless = PackedRequests.of(self._promptless)
        self._batch, self._with_prompt, self._promptless = RequestBatch(), [], []
        return batch

    def add(self, entry: Record | ModelCall, name: str | None) -> None:
        """`name` is that of its envelope or kind of file, if the report should give that as its format."""
        results: Iterable[ReadResult]
        batch, proxy_index, after_clear = self._batch, None, False
        if isinstance(entry, ModelCall):
            results = read_call(entry, str(name), self._options)
        elif entry.problem:
            results = [RequestError(entry.problem)]
            batch.is_log |= entry.problem == TOO_LARGE
            batch.is_broken = True
        else:
            results = read_plain(entry.value, self._options)
            if isinstance(entry.value, dict) and PROXY_LOG in entry.value:
                proxy_index = whole_number(entry.value.get("index"))
                after_clear = entry.value.get(CACHE_CLEARED) is True
                if facts := facts_in(entry.value.get(SERVER)):
                    batch.servers[facts] = None
        place = Place(self._file, entry.line)
        for result in results:
            has_prompt = isinstance(result, tuple) and not isinstance(result[1].prompt, Missing)
            tells_nothing = has_prompt and batch.is_log and len(batch.reads) >= _MOST_SEARCHED
            if not tells_nothing and isinstance(entry, Record) and not entry.problem:
                self._note_shape(entry.value, result)
            if isinstance(result, tuple):
                format_name, request = result
                batch.reads.append(Read(entry.line, proxy_index, after_clear, name or format_name, has_prompt))
                (self._with_prompt if has_prompt else self._promptless).append(replace(request, place=place))
            elif isinstance(result, NotServed):
                batch.passed_over[PassedOver.FAILED.value] += 1
            else:
                batch.reads.append(Read(entry.line, proxy_index, after_clear, problem=str(result)))
            if proxy_index is not None:
                proxy_index += 1
            after_clear = False

    def _note_shape(self, value: object, result: ReadResult) -> None:
        is_unknown = isinstance(result, UnknownShape)
        # A list of strings is prompts when the user names its file, and more likely something else in a folder.
        self._batch.is_log |= isinstance(value, dict) and not is_unknown
        self._batch.num_unknown += is_unknown
        if len(self) < _MOST_SEARCHED and isinstance(result, tuple) and STUB_USAGE not in result[1].caveats:
            self._batch.unread_usage = self._batch.unread_usage or unread_usage(value)
        lacks_prompt = is_unknown or (isinstance(result, tuple) and isinstance(result[1].prompt, Missing))
        if lacks_prompt and len(self._batch.unknown) < MOST_UNKNOWN:
            self._batch.unknown.append(value)
