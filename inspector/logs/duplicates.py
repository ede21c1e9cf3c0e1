"""Finds the calls that a log has twice, as when rotated files overlap. A call that was really sent twice is kept."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from hashlib import blake2b, file_digest
from itertools import chain, filterfalse, pairwise
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from inspector.logs.envelopes.call import ModelCall, PassedOver
from inspector.logs.files.compression import decompressed, open_raw
from inspector.logs.files.opencode_store import SQLITE_MAGIC
from inspector.logs.profile import id_hash
from inspector.logs.request import Request
from inspector.logs.store import StoredRequests

N = TypeVar("N", int, float)
_DAY = 86_400
_START_BYTES = 4096


class _Record(NamedTuple):
    number: int
    file: str
    time: float | None
    call_id: tuple[str, str] | None
    body: bytes
    has_usage: bool


class _Call(NamedTuple):
    id_kind: str | None
    # Those that have a record of it.
    files: set[str]


class Repeats:
    """An export's call with an id is read once. A session that repeats calls goes on from the last of them."""

    def __init__(self) -> None:
        # A hash of an id takes a third of the id's memory.
        self._seen: set[int] = set()
        # By conversation, the id of the call that it repeated last, until a new call follows.
        self._repeated: dict[tuple[str, str | None], Hashable] = {}

    def unless_repeated(self, call: ModelCall, name: str | None) -> ModelCall | PassedOver:
        conversation = str(call.facts.get("session_id")), call.thread
        if (key := hash((name, call.id))) in self._seen:
            self._repeated[conversation] = call.id
            return PassedOver.REPEATED
        self._seen.add(key)
        repeated = self._repeated.pop(conversation, None)
        return replace(call, follows=repeated) if repeated and not call.follows else call


class Identity(NamedTuple):
    key: int
    # Whether it has an export's id or a time, so that it is the same call in another file too.
    is_unique: bool


def identity_of(request: Request) -> Identity:
    """What tells a call that is read again, for a log that is followed."""
    if request.call_id and request.call_id[0] == "export":
        return Identity(hash(request.call_id), True)
    record = _record_of(request)
    return Identity(hash((record.call_id, record.time, record.body)), record.time is not None)


def duplicates(stores: Sequence[StoredRequests], times_by_file: Sequence[Iterable[float]]) -> dict[int, str]:
    """By number, the file of each request that an earlier one stands for. Most logs need not be read again for this."""
    ids = _repeated(chain.from_iterable(store.profile.call_ids for store in stores))
    distinct_times = (set(filterfalse(math.isnan, times)) for times in times_by_file)
    times = _repeated(chain.from_iterable(distinct_times)) if len(times_by_file) > 1 else set()
    found: dict[int, str] = {}
    for store in stores if ids or times else ():
        suspects = (one for one in store if one.time in times or (one.call_id and id_hash(one.call_id) in ids))
        found |= {record.number: record.file for record in _second_records(list(map(_record_of, suspects)))}
    return found


def _second_records(records: list[_Record]) -> Iterator[_Record]:
    # A mock gives every reply the same id, which then tells nothing.
    bodies_of_id = Counter(call_id for call_id, _ in {(record.call_id, record.body) for record in records})
    # The calls so far, under their id and under their time and body.
    calls = defaultdict[Hashable, list[_Call]](list)
    by_id_and_time: dict[Hashable, _Call] = {}
    # How many calls under a key are of no use to a file's records. Thousands of calls may share a key.
    passed = Counter[Hashable]()

    def in_other_file(key: Hashable, file: str, unlike: str | None) -> _Call | None:
        while (at := passed[key, file, unlike]) < len(calls[key]):
            if file not in (call := calls[key][at]).files and not (unlike and call.id_kind == unlike):
                return call
            passed[key, file, unlike] += 1
        return None

    # Of two records of one call, the one with the server's counts is kept.
    for record in sorted(records, key=lambda record: not record.has_usage):
        call_id = record.call_id if bodies_of_id[record.call_id] == 1 else None
        # Two ids of one kind that differ are two calls, whatever their time and body.
        keys: dict[Hashable, str | None] = {call_id: None} if call_id else {}
        if record.time is not None:
            keys[record.time, record.body] = call_id and call_id[0]
        others = (in_other_file(key, record.file, unlike) for key, unlike in keys.items())
        if same := by_id_and_time.get((call_id, record.time)) or next(filter(None, others), None):
            same.files.add(record.file)
            yield record
            continue
        call = _Call(call_id and call_id[0], {record.file})
        if call_id:
            by_id_and_time[call_id, record.time] = call
        for key in keys:
            calls[key].append(call)


def _repeated(numbers: Iterable[N]) -> set[N]:
    """Sorting takes far less memory than counting."""
    return {number for number, following in pairwise(sorted(numbers)) if number == following}


def _record_of(request: Request) -> _Record:
    body = request.prompt, request.model, request.adapter, request.salt, request.user, request.sampling
    digest = blake2b(ascii(body).encode(), digest_size=16).digest()
    # A date alone does not tell two calls apart.
    time = None if request.time and request.time % _DAY == 0 else request.time
    return _Record(
        request.index, request.place.file, time, request.call_id, digest, bool(request.reported_prompt_tokens)
    )


class EqualFiles:
    """Most files differ in their first lines, and are not read whole for this."""

    def __init__(self) -> None:
        self._digest = cache(_content_digest)
        # By a digest of its start, the latest file. Any earlier one with that start is under a digest of its whole.
        self._by_start: dict[bytes | None, str] = {}
        self._by_whole: dict[bytes | None, str] = {}

    def add(self, file: str) -> None:
        self._by_start[self._digest(file, _START_BYTES)] = file

    def equal_to(self, file: str) -> str:
        """The file that was added last with the same content, or "". Ask before adding `file`."""
        if not ((start := self._digest(file, _START_BYTES)) and (latest := self._by_start.get(start))):
            return ""
        self._by_whole[self._digest(latest)] = latest
        return self._by_whole.get(whole, "") if (whole := self._digest(file)) else ""


def _content_digest(file: str, size: int | None = None) -> bytes | None:
    """Of what it holds once it is decompressed. None if it cannot be read, which its reader will report."""
    try:
        with open_raw(file, file) as raw, decompressed(raw, file) as source:
            # A database holds more than its log, and its last changes are in another file.
            if source.peek(16).startswith(SQLITE_MAGIC):
                return None
            return (blake2b(source.read(size)) if size else file_digest(source, "blake2b")).digest()
    except Exception:  # each compression library has errors of its own
        return None
