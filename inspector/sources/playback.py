"""Reads a recording, or a bare capture of a server's frames, into a fleet."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgpack
import msgspec
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import unpack
from engine.codec import decode_batch
from engine.errors import UserError
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from inspector.diagnosis.memory import FOR_A_FILE
from inspector.logs.fields import fields
from inspector.logs.formats.metadata import with_metadata
from inspector.logs.formats.table import read_record
from inspector.logs.request import Place
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.attach.stream import Stream
from inspector.sources.monitor import Monitor
from inspector.sources.recorder import FORMAT, VERSION
from inspector.view.watched_cache import CacheId, StreamStats, WatchedCache

_LARGEST_RECORD = 1 << 30
_END = object()


class _Tokenizer(msgspec.Struct, tag="tokenizer"):
    name: str
    named: bool
    spec: bytes
    stands_in: bool = False


class _OfACache(msgspec.Struct):
    stream: int
    pool: str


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


class _Reply(_OfACache, tag="reply"):
    request: int
    record: bytes
    output: bytes


_Record = _Tokenizer | _Batch | _Notice | _Prompt | _Reply
_TAGS = ("tokenizer", "batch", "notice", "prompt", "reply")


class Playback:
    def __init__(self, monitor: Monitor, name: str) -> None:
        self._monitor, self._name = monitor, name
        self._streams: dict[int, StreamStats] = {}
        self._capture: Stream | None = None
        self._damage: str | None = None
        self._objects = self._read()
        first = next(self._objects, None)
        monitor.is_recording, monitor.is_loading, monitor.memory = True, True, FOR_A_FILE
        # Without this mark, its requests are numbered from 1, and not as their log numbers them.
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

    def _apply(self, record: _Record) -> None:
        if isinstance(record, _Tokenizer):
            if not self._monitor.decodes:
                self._monitor.read_with(_encoder(record))
            return
        watched = self._cache(record)
        if isinstance(record, _Notice):
            self._monitor.notice(watched, record.text)
        elif isinstance(record, _Prompt):
            prompt = _tokenized(record if self._indexed else _indexed(record))
            self._monitor.expect(watched, self._monitor.encoder.decoded(prompt) if watched.decodes else prompt)
        elif isinstance(record, _Reply):
            if asked := watched.attribution.expected(record.request):
                [request] = with_metadata([asked.request], fields(json.loads(record.record), "The reply"))
                self._monitor.answer(watched, replace(asked, request=request, output_ids=unpack(record.output)))
        else:
            malformed = watched.stats.malformed
            for name, value in asdict(record.tally).items():
                setattr(watched.stats, name, value)
            watched.stats.malformed = max(malformed, watched.stats.malformed)
            if record.batch:
                batch, live = decode_batch(record.batch), watched.timeline.live
                if not self._indexed and (live.info is None or live.source.requests):
                    batch = replace(batch, events=tuple(ev.renumbered(event, -1) for event in batch.events))
                self._monitor.add(watched, batch)

    def _cache(self, record: _OfACache) -> WatchedCache:
        if record.stream not in self._streams:
            self._streams[record.stream] = (self._monitor.open("") if self._streams else self._main).stats
        # The format has only a pool's name, and in it a replica is named by its rank alone.
        pool = CacheId(record.pool, re.fullmatch(r"(rank \d+)?", record.pool) is not None)
        return self._monitor.cache(self._streams[record.stream], pool)


def _encoder(record: _Tokenizer) -> Encoder:
    spec = msgspec.msgpack.decode(zlib.decompressobj().decompress(record.spec, _LARGEST_RECORD), type=TokenizerSpec)
    encoder = Encoder(TextOptions(record.name if record.named else None))
    try:
        encoder.tokenizer = Tokenizer(record.name, spec)
    except Exception as error:  # `tokenizers` raises no narrower kind
        raise ValueError("Its tokenizer is damaged.") from error
    encoder.templates.uses_fallback_template = record.stands_in
    return encoder


def _indexed(record: _Prompt) -> _Prompt:
    """Brings up to date a record from before requests had their log's numbers."""
    file, line = record.place
    # A fixed copy had this word for its file, and the number of its original for its line.
    fix_of = line - 1 if file == "repaired" and line < record.request else None
    return replace(record, request=record.request - 1, fix_of=fix_of)


def _tokenized(record: _Prompt) -> TokenizedRequest:
    [request] = read_record(json.loads(record.record), None, is_request=True)[1]
    request = replace(request, index=record.request, place=Place(*record.place), fix_of=record.fix_of)
    request = replace(request, reported_cached_tokens=record.reported_cached_tokens)
    step = max(record.tokens_per_id, 1)
    if record.length // step != len(ids := unpack(record.tokens)):
        raise ValueError("A prompt's length disagrees with its tokens.")
    return TokenizedRequest(request, (ids,), record.length, unpack(record.output), record.model, step)
