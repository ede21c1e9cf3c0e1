"""Reads a recording, or a bare capture of a server's frames, into a fleet."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgpack
import msgspec
from msgspec.structs import replace

from engine.cache.keys import unpack
from engine.codec import decode_batch
from engine.errors import UserError
from engine.text.tokenizer import Tokenizer, TokenizerSpec
from inspector.logs.formats.table import read_record
from inspector.logs.request import Place
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest
from inspector.sources.attach.stream import Stream
from inspector.sources.fleet import Fleet
from inspector.sources.recorder import FORMAT, VERSION
from inspector.view.session import Session, StreamStats

_LARGEST_RECORD = 1 << 30
_END = object()


class _Tokenizer(msgspec.Struct, tag="tokenizer"):
    name: str
    named: bool
    spec: bytes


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


_Record = _Tokenizer | _Batch | _Notice | _Prompt
_TAGS = ("tokenizer", "batch", "notice", "prompt")


class Playback:
    def __init__(self, fleet: Fleet, name: str) -> None:
        self._fleet, self._name = fleet, name
        self._streams: dict[int, StreamStats] = {}
        self._capture: Stream | None = None
        self._damage: str | None = None
        self._objects = self._read()
        first = next(self._objects, None)
        fleet.is_recording = True
        self._main = fleet.open(name)
        if isinstance(first, list) and len(first) == 3 and all(isinstance(frame, bytes) for frame in first):
            self._capture = Stream(fleet, self._main)
            self._capture.take(first)
        elif not isinstance(first, dict) or first.get("format") != FORMAT:
            raise UserError(f"{name} is not a recording. Make one with --record; for a log of prompts, use `watch`.")
        elif first.get("version") != VERSION:
            version = str(first.get("version"))[:20]
            raise UserError(f"{name} has format version {version}, and this release reads {VERSION}. Upgrade it.")
        fleet.feeds.append(self)

    def trouble(self) -> str | None:
        return self._damage

    def pump(self) -> bool:
        fields: Any = next(self._objects, _END)
        if fields is _END:
            return False
        try:
            if self._capture:
                self._capture.take(msgspec.convert(fields, list[bytes], builtin_types=(bytes,)))
            # A later release may add kinds of record within this version.
            elif fields["type"] in _TAGS:
                self._apply(msgspec.convert(fields, _Record, builtin_types=(bytes,)))
        except (ValueError, TypeError, KeyError, RecursionError, zlib.error, msgspec.MsgspecError, UserError):
            self._main.stats.malformed += 1
            self._damage = f"{self._name} has damaged records, which were skipped."
        return True

    def _read(self) -> Iterator[Any]:
        try:
            with Path(self._name).open("rb") as file:
                unpacker, whole = (
                    msgpack.Unpacker(file, max_buffer_size=_LARGEST_RECORD, max_array_len=64, max_map_len=64),
                    0,
                )
                for fields in unpacker:
                    whole = unpacker.tell()
                    yield fields
                if file.seekable() and whole < file.tell():
                    self._damage = f"{self._name} was cut short. It is shown up to its last whole batch."
        except OSError as error:
            raise UserError(f"Cannot read {self._name}: {error.strerror}.") from error
        except (ValueError, msgpack.UnpackException):
            self._damage = f"{self._name} is damaged. It is shown up to its last whole batch."

    def _apply(self, record: _Record) -> None:
        if isinstance(record, _Tokenizer):
            if not self._fleet.decodes:
                self._fleet.read_with(_encoder(record))
            return
        session = self._session(record)
        if isinstance(record, _Notice):
            self._fleet.notice(session, record.text)
        elif isinstance(record, _Prompt):
            self._fleet.expect(session, _encoded(record))
        else:
            malformed = session.stats.malformed
            for name, value in asdict(record.tally).items():
                setattr(session.stats, name, value)
            session.stats.malformed = max(malformed, session.stats.malformed)
            if record.batch:
                self._fleet.add(session, decode_batch(record.batch))

    def _session(self, record: _OfACache) -> Session:
        if record.stream not in self._streams:
            self._streams[record.stream] = (self._fleet.open("") if self._streams else self._main).stats
        return self._fleet.session(self._streams[record.stream], record.pool)


def _encoder(record: _Tokenizer) -> Encoder:
    spec = msgspec.msgpack.decode(zlib.decompressobj().decompress(record.spec, _LARGEST_RECORD), type=TokenizerSpec)
    encoder = Encoder(TextOptions(record.name if record.named else None))
    try:
        encoder.tokenizer = Tokenizer(record.name, spec)
    except Exception as error:  # `tokenizers` raises no narrower kind
        raise ValueError("Its tokenizer is damaged.") from error
    return encoder


def _encoded(record: _Prompt) -> TokenizedRequest:
    [request] = read_record(json.loads(record.record), None, is_request=True)[1]
    request = replace(request, index=record.request, place=Place(*record.place))
    step = max(record.tokens_per_id, 1)
    return TokenizedRequest(request, (unpack(record.tokens),), record.length, unpack(record.output), record.model, step)
