"""Every envelope, in the order they are tried, and the stage that opens those in a file's records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.envelopes import (
    atif,
    bedrock_log,
    claude_code,
    claude_trace,
    cline,
    codex,
    gemini_cli,
    http,
    kv_cache_tester,
    langfuse,
    litellm,
    mini_swe_agent,
    opencode,
    otel,
    pi,
    swe_agent,
)
from inspector.logs.envelopes.call import Entry, LineReader, Logged, ModelCall
from inspector.logs.fields import Fields, canonical, fields
from inspector.logs.files.stream import Record
from inspector.logs.request import Place
from inspector.runtime.spool import Spool, spooled


class Envelope(Struct, frozen=True):
    # Its records have at least one of these keys. Only such records are tried with `matches`.
    keys: tuple[str, ...]
    matches: Callable[[Fields], bool]
    read: Callable[[Iterable[Logged]], Iterator[Entry]] | type[LineReader]
    # Whether a call is spread over records, so that it reads all of a file's together.
    gathers: bool = False
    # Once a file is known to be one of these, its lines of any further kind belong to it too.
    is_other_line: Callable[[Fields], bool] | None = None
    # Facts that only a file's place tells. They replace those of its calls.
    facts_of_file: Callable[[Path], Fields] | None = None


ENVELOPES = {
    "har": Envelope(("log",), http.is_archive, http.read_archives),
    "vcr": Envelope(http.CASSETTE_KEYS, http.is_cassette, http.read_cassettes),
    "bedrock-log": Envelope(("schema_type",), bedrock_log.matches, bedrock_log.read),
    "litellm": Envelope(("call_type", "data"), litellm.matches, litellm.read),
    "swe-agent": Envelope(("trajectory",), swe_agent.matches, swe_agent.read),
    "mini-swe-agent": Envelope(("trajectory_format",), mini_swe_agent.matches, mini_swe_agent.read),
    "atif": Envelope(("schema_version",), atif.matches, atif.read),
    "claude-trace": Envelope(("logged_at",), claude_trace.matches, claude_trace.read),
    "opencode": Envelope(("info",), opencode.matches, opencode.read),
    "kv-cache-tester": Envelope(("requests",), kv_cache_tester.matches, kv_cache_tester.read),
    "langfuse": Envelope(("observations", "data", "type", "bookmarked"), langfuse.matches, langfuse.read, gathers=True),
    "otel": Envelope(otel.KEYS, otel.matches, otel.read, gathers=True),
    "codex": Envelope(("payload",), codex.matches, codex.Reader, is_other_line=codex.is_other_line),
    "pi": Envelope(("cwd", "message"), pi.matches, pi.read, True, pi.is_other_line),
    "gemini-cli": Envelope(
        gemini_cli.KEYS, gemini_cli.matches, gemini_cli.read, True, gemini_cli.is_other_line, gemini_cli.facts_of_file
    ),
    "cline": Envelope(("say", "ask"), cline.matches, cline.read, gathers=True, facts_of_file=cline.facts_of_file),
    "claude-code": Envelope(
        ("type",), claude_code.matches, claude_code.Reader, is_other_line=claude_code.is_other_line
    ),
}
_KEYS = frozenset(key for envelope in ENVELOPES.values() for key in envelope.keys)


Opened = tuple[str | None, Record | Entry]


class EnvelopeOpener:
    """Takes one file's records in order. Each comes out with its envelope's name, or as it is if it is in none."""

    def __init__(self, file: str, only: str | None) -> None:
        """`only` forces one envelope."""
        self._file, self._only = file, only
        self._readers: dict[str, LineReader] = {}
        # What can be read only at the file's end. It is on disk, as most of it is text that no call needs.
        self.gathered = defaultdict[str, Spool[Logged]](Spool)

    def take(self, record: Record | Entry) -> Iterable[Opened]:
        value = mini_swe_agent.as_record(record.value) if isinstance(record, Record) else None
        if not (isinstance(record, Record) and isinstance(value, dict)) or record.problem:
            return [(None, record)]
        name, folded = _recognised(value, [*self._readers, *self.gathered], self._only)
        if name is None:
            return [(None, record)]
        if isinstance(read := ENVELOPES[name].read, type):
            if name not in self._readers:
                self._readers[name] = read()
            try:
                return [(name, entry) for entry in self._readers[name].take(record.line, folded)]
            except RequestError as error:
                return [(name, Record(record.line, problem=str(error)))]
        if not ENVELOPES[name].gathers:
            return _read(name, [Logged(Place(self._file, record.line), folded)])
        self.gathered[name].append(Logged(Place(self._file, record.line), folded))
        return ()

    def pause(self) -> Iterator[Opened]:
        return ((name, entry) for name, reader in self._readers.items() for entry in reader.pause())

    def end(self) -> Iterator[Opened]:
        yield from ((name, entry) for name, reader in self._readers.items() for entry in reader.end())
        for name, spool in self.gathered.items():
            yield from _read(name, spool)


def open_envelopes(records: Iterable[Record | Entry], file: str, only: str | None) -> Iterator[Opened]:
    opener = EnvelopeOpener(file, only)
    for record in records:
        yield from opener.take(record)
    yield from opener.end()


def with_file_facts(call: ModelCall, name: str, path: Path) -> ModelCall:
    """`name` is its envelope's. A `Place` will not do for `path`, as a redacted log's files have numbers."""
    of_file = ENVELOPES[name].facts_of_file
    return replace(call, facts=call.facts | of_file(path.absolute())) if of_file else call


def is_in_envelope(value: object) -> bool:
    return isinstance(value, dict) and _recognised(value, (), None)[0] is not None


def may_be_in_envelope(value: object) -> bool:
    """Whether it could belong to an export, depending on the other records of its file."""
    return isinstance(value, dict) and _recognised(value, ENVELOPES, None)[0] is not None


def _recognised(value: Fields, seen: Iterable[str], only: str | None) -> tuple[str | None, Fields]:
    if not only and _KEYS.isdisjoint(map(canonical, value)):
        return None, value
    try:
        record = fields(value, "The record")
        if only:
            return only, record
        # Those that its file already has come first, which is far quicker.
        for name in chain(seen, ENVELOPES):
            if not record.keys().isdisjoint(ENVELOPES[name].keys) and ENVELOPES[name].matches(record):
                return name, record
        others = (name for name in seen if (belongs := ENVELOPES[name].is_other_line) and belongs(record))
        return next(others, None), record
    except RequestError:
        # Reading it as a plain record gives the message.
        return None, value


def _read(name: str, records: Iterable[Logged]) -> Iterator[tuple[str, Record | Entry]]:
    envelope = ENVELOPES[name]
    assert not isinstance(envelope.read, type)
    try:
        # All are read before the first is given out, as a later record may be bad.
        entries = spooled(envelope.read(records)) if envelope.gathers else list(envelope.read(records))
    except RequestError:
        # Tried alone, a bad record costs only itself.
        good = []
        for logged in records:
            try:
                list(envelope.read([logged]))
                good.append(logged)
            except RequestError as error:
                yield name, Record(logged.place.line, problem=str(error))
        entries = list(envelope.read(good))
    yield from ((name, entry) for entry in entries)
