"""Events and commands as msgpack. The format is described in docs/events.md."""

from collections.abc import Iterator, Mapping
from typing import IO, Any, get_args

import msgpack
import msgspec

from engine.commands import Command
from engine.events import Batch, Event

VERSION = 1

_EVENTS = frozenset(kind.__struct_config__.tag for kind in get_args(Event))
_COMMANDS: Mapping[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}


class CodecError(ValueError):
    """The bytes are not a batch that this version can read."""


class _Envelope(msgspec.Struct):
    version: int
    time: float
    step: int
    events: tuple[Event, ...]


_DECODER = msgspec.msgpack.Decoder(_Envelope)


def encode_batch(batch: Batch) -> bytes:
    return msgspec.msgpack.encode(_Envelope(VERSION, batch.time, batch.step, batch.events))


def decode_batch(payload: bytes) -> Batch:
    """Unknown fields and tags are passed over, so that one version can gain them."""
    try:
        envelope = _DECODER.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        envelope = _decode_known(payload)
    if envelope.version != VERSION:
        raise CodecError(f"The events have format version {envelope.version!r}; this release reads version {VERSION}.")
    return Batch(envelope.time, envelope.step, envelope.events)


def _decode_known(payload: bytes) -> _Envelope:
    try:
        fields: dict[str, Any] = msgpack.unpackb(payload)
        if fields["version"] != VERSION:
            return _Envelope(fields["version"], 0, 0, ())
        fields["events"] = [event for event in fields["events"] if event["type"] in _EVENTS]
        return msgspec.convert(fields, _Envelope, builtin_types=(bytes,))
    except (ValueError, TypeError, KeyError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise CodecError(f"Malformed event batch: {error!r}") from error


def encode_command(command: Command) -> bytes:
    return bytes(msgpack.packb({"type": type(command).__name__, **msgspec.to_builtins(command)}))


def read_commands(stream: IO[bytes]) -> Iterator[Command]:
    """Commands from an unbuffered pipe, until it closes."""
    for fields in msgpack.Unpacker(stream, read_size=1 << 16, max_buffer_size=1 << 30):
        yield msgspec.convert(fields, _COMMANDS[fields["type"]])
