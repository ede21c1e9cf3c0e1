"""Reads logs that are still being written, and gives each call once.

JSON Lines are read on from where they ended. Any other file, and one whose calls are spread over its records, is read
again whenever it changes.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from more_itertools import partition
from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs import times
from inspector.logs.agents import is_agent
from inspector.logs.batch import BatchMaker, RequestBatch
from inspector.logs.chains import Chains
from inspector.logs.duplicates import Repeats, identity_of
from inspector.logs.envelopes.call import ModelCall
from inspector.logs.envelopes.table import EnvelopeOpener, Opened, with_file_facts
from inspector.logs.file_reader import NEVER_A_LOG
from inspector.logs.files import containers
from inspector.logs.files.changes import Changes, Stamp
from inspector.logs.files.containers import Container
from inspector.logs.files.paths import Listed
from inspector.logs.files.stream import Record
from inspector.logs.files.tail import Tail, first_lines
from inspector.logs.format_names import ENVELOPES, FILE_FORMATS
from inspector.logs.formats import hash_trace, usage
from inspector.logs.log import Log
from inspector.logs.notes import skipped_text
from inspector.logs.numbering import Numbering
from inspector.logs.profile import LogProfile
from inspector.logs.reader import read_logs
from inspector.logs.records import ReadOptions
from inspector.logs.request import FIXED_COPY, Missing, Place, Request, Skipped
from inspector.logs.server_facts import ServerFacts
from inspector.logs.since import Since
from inspector.logs.unknown_files import check_is_known
from inspector.runtime.spool import Pack

_DAY = 86_400
# A file that is being written anew cannot be read for a moment, so a problem is told once it has lasted this long.
_PROBLEM_SECONDS = 2
_OF_LINES = (Container.TEXT, Container.CSV, Container.VLLM_LOG, Container.SGLANG_LOG)


@dataclass(slots=True)
class _Growing:
    """A file of JSON Lines."""

    opener: EnvelopeOpener
    tail: Tail = field(default_factory=Tail)
    calls: Counter[int] = field(default_factory=Counter)
    is_log: bool = False


class Follower:
    def __init__(self, paths: Sequence[str], options: ReadOptions, since: Since | None = None) -> None:
        """Without `since`, an agent's sessions are read, whole, once they have been active within a day."""
        self._changes, self._options, self._since = Changes(paths), options, since
        self._active = Since(time.time() - _DAY) if not since and all(map(is_agent, paths)) else None
        self._growing: dict[tuple[int, int], _Growing] = {}
        self._repeats, self._numbering, self._chains = Repeats(), Numbering(), Chains()
        self._numbered: _Growing | None = None
        # By a call's identity, how many such were given: of all files, and where it is told by its file alone.
        self._given, self._given_of_file = Counter[int](), dict[str, Counter[int]]()
        self._profile = LogProfile()
        self._server: ServerFacts | None = None
        # By file, what is wrong with it and when to tell that.
        self._problems: dict[str, tuple[str, float]] = {}
        self._told: set[str] = set()

    def poll(self) -> Log:
        """The calls that are new, in order of time. The first poll has all that the files hold."""
        requests, since = list[Request](), self._since or self._active
        for listed, stamp in self._changes.poll():
            path = str(listed.file)
            is_wanted = listed.is_named or not NEVER_A_LOG.search(Path(path).as_posix())
            if is_wanted and (not since or since.keeps_file(path)):
                requests += self._read(listed, stamp)
        due = {text for text, at in self._problems.values() if at <= time.monotonic()} - self._told
        self._told |= due
        return replace(self._log_of(requests) if requests else Log([], []), warnings=sorted(due))

    def _log_of(self, requests: list[Request]) -> Log:
        self._profile.absorb(LogProfile.of(requests))
        ranks = times.time_ranks([one.index for one in requests], self._profile.times[-len(requests) :])
        requests = [request for _, request in sorted(zip(ranks, requests, strict=True))]
        for request in requests:
            self._chains.add(request)
        requests = list(map(usage.with_zeros(self._profile), map(self._chains.whole, requests)))
        later = self._since.later(requests) if self._since else requests
        whole, promptless = partition(lambda request: isinstance(request.prompt, Missing), later)
        shapes = self._profile.shapes
        size = hash_trace.block_size_of(shapes, self._options.block_size) if shapes else None
        return Log(list(whole), [], promptless=list(promptless), server=self._server, trace_block_size=size)

    def _read(self, listed: Listed, stamp: Stamp) -> list[Request]:
        path = str(listed.file)
        try:
            with Path(path).open("rb") as file:
                growing = self._growing.get(stamp.identity)
                if not (growing and growing.tail.goes_on_in(file)):
                    self._growing.pop(stamp.identity, None)
                    head = first_lines(file)
                    if not stamp.size or (head.startswith(FIXED_COPY.encode()) and not listed.is_named):
                        self._given_of_file.pop(path, None)
                        return []
                    if growing := self._as_growing(path, head):
                        self._growing[stamp.identity] = growing
                if growing and (requests := self._read_on(listed, growing, file)) is not None:
                    return requests
            return self._read_whole(listed)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._problems[path] = f"Cannot read {path}: {error.strerror}.", time.monotonic()
        except UserError as error:
            if listed.is_named:
                self._problems[path] = str(error), time.monotonic() + _PROBLEM_SECONDS
        return []

    def _as_growing(self, path: str, head: bytes) -> _Growing | None:
        name, text = self._options.format, head.decode(errors="replace").removeprefix("\ufeff")
        if not head or name in FILE_FORMATS:
            return None
        if containers.detect(head, text, path, "jsonl", self._options.field) is not Container.JSON:
            return None
        return _Growing(EnvelopeOpener(path, name if name in ENVELOPES else None))

    def _read_on(self, listed: Listed, growing: _Growing, file: BinaryIO) -> list[Request] | None:
        """None if it has calls that can be read only with the whole file."""
        path = str(listed.file)
        maker = BatchMaker(path, self._options)
        for name, entry in self._entries(growing, file):
            growing.is_log |= name is not None
            if isinstance(entry, ModelCall):
                call = with_file_facts(entry, str(name), Path(path))
                entry = call if call.id is None else self._repeats.unless_repeated(call, name)
            if isinstance(entry, Record | ModelCall):
                maker.add(entry, name)
        if growing.opener.gathered:
            return None
        batch = maker.take()
        growing.is_log |= batch.is_log
        if not (listed.is_named or growing.is_log):
            return []
        if not (self._options.format or self._options.field):
            profiles = [batch.with_prompt.profile, batch.promptless.profile]
            try:
                check_is_known(path, profiles, batch.num_unknown, batch.unread_usage)
            except UserError as error:
                self._problems[path] = str(error), 0
                return []
        self._server = self._server or next((facts for facts in batch.servers if facts.cache), None)
        return list(self._new_in(batch, path, growing))

    def _entries(self, growing: _Growing, file: BinaryIO) -> Iterator[Opened]:
        if growing.opener.gathered:
            return
        for record in growing.tail.records(file):
            yield from growing.opener.take(record) if self._options.has_envelopes else [(None, record)]
            if growing.opener.gathered:
                return
        yield from growing.opener.pause()

    def _new_in(self, batch: RequestBatch, path: str, growing: _Growing) -> Iterator[Request]:
        """Numbered as in `analyze`, as far as the order in which files grow allows."""
        if self._numbered is not growing:
            self._numbered = growing
            self._numbering.begin_file()
        if skipped := [Skipped(Place(path, read.line), read.problem) for read in batch.reads if read.problem]:
            self._problems[path] = skipped_text(skipped, len(skipped)), 0
        promptless, whole = (iter(Pack(some.data, 0).open()) for some in (batch.promptless, batch.with_prompt))
        for read in batch.reads:
            if read.problem is None:
                request = next(whole if read.has_prompt else promptless)
                identity = identity_of(request)
                if not identity.is_unique or _is_new(identity.key, growing.calls, self._given):
                    yield replace(request, index=self._numbering.take(read.proxy_index), after_clear=read.after_clear)

    def _read_whole(self, listed: Listed) -> list[Request]:
        path = str(listed.file)
        # Counted first, as the file may grow meanwhile.
        whole_lines = _count_lines(path)
        log = read_logs([listed], self._options)
        self._server = self._server or log.server
        self._problems.pop(path, None)
        if log.skipped:
            self._problems[path] = skipped_text(log.skipped, log.num_skipped), time.monotonic() + _PROBLEM_SECONDS
        requests = sorted((*log.requests, *log.promptless), key=lambda request: request.index)
        if whole_lines is not None and log.files[0].container in _OF_LINES:
            requests = [request for request in requests if request.place.line <= whole_lines]
        if self._active:
            sessions = {request.session for request in self._active.later(requests)}
            requests = [request for request in requests if request.session in sessions]
        calls, given_here, new = Counter[int](), self._given_of_file.get(path, Counter()), []
        for request in requests:
            identity = identity_of(request)
            if _is_new(identity.key, calls, self._given if identity.is_unique else given_here):
                new.append(replace(request, index=self._numbering.take(None)))
        self._given_of_file[path] = calls
        return new


def _is_new(key: int, in_file: Counter[int], given: Counter[int]) -> bool:
    """A file may have equal calls by right, so only those beyond the number that was given are new."""
    in_file[key] += 1
    if is_new := in_file[key] > given[key]:
        given[key] += 1
    return is_new


def _count_lines(path: str) -> int | None:
    """Those that have their ending. None for a file that is no plain text."""
    with Path(path).open("rb") as file:
        if b"\0" in file.read(1024):
            return None
        file.seek(0)
        return sum(line.endswith(b"\n") for line in file)
