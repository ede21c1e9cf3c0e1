"""Reads a recording, or a bare capture of a server's frames, into a fleet."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import msgpack
import msgspec
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import unpack
from engine.codec import decode_batch, encode_batch
from engine.errors import TemplateLimitError, UserError
from engine.text.chat import Chat
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.logs.fields import fields
from inspector.logs.formats.metadata import with_metadata
from inspector.logs.formats.table import read_record
from inspector.logs.request import LOGGED_AT, Place, Request
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.attach.stream import Stream
from inspector.sources.monitor import Monitor
from inspector.sources.recorder import EXTRA_FIELDS, FORMAT, VERSION
from inspector.view.source import DEVICES
from inspector.view.watched_cache import CacheId, StreamStats, WatchedCache

_LARGEST_RECORD = 1 << 30
_END = object()


class _Tokenizer(msgspec.Struct, tag="tokenizer"):
    name: str
    named: bool
    spec: bytes
    stands_in: bool = False


class _OfACache(msgspec.Struct, kw_only=True):
    stream: int
    pool: str
    # None in a recording from before it was written.
    is_replica: bool | None = None


class _StartOver(_OfACache, tag="start_over"):
    pass


class _Batch(_OfACache, tag="batch"):
    tally: StreamStats
    batch: bytes | None


class _Notice(_OfACache, tag="notice"):
    text: str


class _Prompt(_OfACache, tag="prompt"):
    request: int
    record: bytes
    place: tuple[str, int]
    model: str
    tokens: bytes
    output: bytes
    length: int
    tokens_per_id: int
    fix_of: int | None = None
    reported_cached_tokens: int | None = None
    extra: bytes = b"{}"


class _Reply(_OfACache, tag="reply"):
    request: int
    record: bytes
    output: bytes
    extra: bytes = b"{}"


_Record = _Tokenizer | _Batch | _Notice | _Prompt | _Reply | _StartOver
_TAGS = [kind.__struct_config__.tag for kind in get_args(_Record)]
_FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(Request) if field.name in EXTRA_FIELDS}


class Playback:
    def __init__(self, monitor: Monitor, name: str) -> None:
        self._monitor, self._name = monitor, name
        self._streams: dict[int, StreamStats] = {}
        self._first_events: dict[tuple[int, str], ev.Ready] = {}
        self._capture: Stream | None = None
        self._damage: str | None = None
        self._objects = self._read()
        first = next(self._objects, None)
        monitor.is_recording, monitor.is_loading, monitor.memory = True, True, FOR_A_FILE
        self._indexed = isinstance(first, dict) and first.get("indexed") is True
        self._main = monitor.open(name)
        if isinstance(first, list) and len(first) == 3 and all(isinstance(frame, bytes) for frame in first):
            self._capture = Stream(monitor, self._main)
            self._capture.take(first)
        elif not isinstance(first, dict) or first.get("format") != FORMAT:
            raise UserError(f"{name} is not a recording. Make one with --record; for a log of prompts, use `watch`.")
        elif first.get("version") != VERSION:
            version = str(first.get("version"))[:20]
            raise UserError(f"{name} has format version {version}, and this release reads {VERSION}. Upgrade it.")
        monitor.feeds.append(self)

    def trouble(self) -> str | None:
        return self._damage

    def pump(self) -> bool:
        found: Any = next(self._objects, _END)
        if found is _END:
            self._monitor.is_loading = False
            return False
        try:
            if self._capture:
                self._capture.take(msgspec.convert(found, list[bytes], builtin_types=(bytes,)))
            # A later release may add kinds of record within this version.
            elif found["type"] in _TAGS:
                self._apply(msgspec.convert(found, _Record, builtin_types=(bytes,)))
        except TemplateLimitError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError, zlib.error, msgspec.MsgspecError, UserError):
            self._main.stats.malformed += 1
            self._damage = f"{self._name} has damaged records, which were skipped."
        return True

    def _read(self) -> Iterator[Any]:
        try:
            with Path(self._name).open("rb") as file:
                unpacker = msgpack.Unpacker(file, max_buffer_size=_LARGEST_RECORD, max_array_len=64, max_map_len=64)
                whole = 0
                for found in unpacker:
                    whole = unpacker.tell()
                    yield found
                if file.seekable() and whole < file.tell():
                    self._damage = f"{self._name} was cut short. It is shown up to its last whole batch."
        except OSError as error:
            raise UserError(f"Cannot read {self._name}: {error.strerror}.") from error
        except (ValueError, msgpack.UnpackException):
            self._damage = f"{self._name} is damaged. It is shown up to its last whole batch."

    def _apply(self, record: _Tokenizer | _OfACache) -> None:
        if isinstance(record, _Tokenizer):
            if not self._monitor.decodes:
                self._monitor.read_with(_encoder(record, self._monitor.encoder))
            return
        if record.is_replica is None:
            record = _upgraded(record, self._indexed, self._first_events)
        if record.stream not in self._streams:
            self._streams[record.stream] = (self._monitor.open("") if self._streams else self._main).stats
        watched = self._monitor.cache(self._streams[record.stream], CacheId(record.pool, bool(record.is_replica)))
        if isinstance(record, _Notice):
            self._monitor.notice(watched, record.text)
        elif isinstance(record, _StartOver):
            self._monitor.start_over(watched)
        elif isinstance(record, _Prompt):
            self._monitor.expect(watched, _tokenized(record, watched))
        elif isinstance(record, _Reply) and (asked := watched.attribution.expected(record.request)):
            [request] = with_metadata([asked.request], fields(json.loads(record.record), "The reply"))
            answered = replace(asked, request=_with_extra(request, record.extra), output_ids=unpack(record.output))
            self._monitor.answer(watched, answered)
        elif isinstance(record, _Batch):
            malformed = watched.stats.malformed
            for name, value in asdict(record.tally).items():
                setattr(watched.stats, name, value)
            watched.stats.malformed = max(malformed, watched.stats.malformed)
            if record.batch:
                self._monitor.add(watched, decode_batch(record.batch))


def _upgraded(record: _OfACache, is_indexed: bool, first_events: dict[tuple[int, str], ev.Ready]) -> _OfACache:
    """A record of an earlier release, as it would be written today. Only here is anything told by its name.

    Unless `is_indexed`, requests are numbered from 1. `first_events` gathers each cache's `Ready`.
    """
    record = replace(record, is_replica=re.fullmatch(r"(rank \d+)?", record.pool) is not None)
    if isinstance(record, _Prompt) and not is_indexed:
        # A fixed copy had this word for its file, and the number of its original for its line.
        file, line = record.place
        fix_of = line - 1 if file == "repaired" and line < record.request else None
        return replace(record, request=record.request - 1, fix_of=fix_of)
    if not (isinstance(record, _Batch) and record.batch):
        return record
    batch, events, origins = decode_batch(record.batch), [], {device: name for name, device in DEVICES.items()}
    for event in batch.events:
        if isinstance(event, ev.Ready):
            event = first_events[record.stream, record.pool] = replace(
                event, origin=origins.get(event.device, "engine")
            )
        # Another server's chains keep their numbers, as 0 is an unknown one there.
        is_inferred = (ready := first_events.get((record.stream, record.pool))) and ready.inferred
        events.append(event if is_indexed or is_inferred else ev.renumbered(event, -1))
    return replace(record, batch=encode_batch(replace(batch, events=tuple(events))))


def _encoder(record: _Tokenizer, unnamed: Encoder) -> Encoder:
    """The default tokenizer may be recorded after a cache has begun, so it goes to the encoder that is in use."""
    spec = msgspec.msgpack.decode(zlib.decompressobj().decompress(record.spec, _LARGEST_RECORD), type=TokenizerSpec)
    encoder = Encoder(TextOptions(record.name)) if record.named else unnamed
    try:
        encoder.tokenizer = Tokenizer(record.name, spec)
    except Exception as error:  # `tokenizers` raises no narrower kind
        raise ValueError("Its tokenizer is damaged.") from error
    encoder.templates.uses_fallback_template = record.stands_in
    return encoder


def _tokenized(record: _Prompt, watched: WatchedCache) -> TokenizedRequest:
    [request] = read_record(json.loads(record.record), None, is_request=True)[1]
    known = {"fix_of": record.fix_of, "reported_cached_tokens": record.reported_cached_tokens}
    request = _with_extra(replace(request, index=record.request, place=Place(*record.place), **known), record.extra)
    if record.length and not watched.setup.facts.is_own_server:
        # A hosted cache needs the ids block by block. Its tokenizer is the built-in one, or in the recording.
        watched.decodes = True
        return watched.encoder.encode(request)
    step = max(record.tokens_per_id, 1)
    if record.length // step != len(ids := unpack(record.tokens)):
        raise ValueError("A prompt's length disagrees with its tokens.")
    prompt = TokenizedRequest(request, (ids,), record.length, unpack(record.output), record.model, step)
    return watched.encoder.decoded(prompt) if watched.decodes else prompt


def _with_extra(request: Request, extra: bytes) -> Request:
    known, prompt = msgspec.convert(json.loads(extra), dict[str, Any]), request.prompt
    if isinstance(prompt, Chat) and any(paths := msgspec.convert(known.get(LOGGED_AT, []), list[str | None])):
        pairs = zip(prompt.messages, paths, strict=True)
        prompt = replace(prompt, messages=tuple({**one, LOGGED_AT: path} if path else one for one, path in pairs))
    typed = {name: msgspec.convert(known[name], kind) for name, kind in _FIELD_TYPES.items() if name in known}
    return replace(request, prompt=prompt, **typed)
