"""Events and commands as msgpack. The format is described in docs/events.md."""

from collections.abc import Iterator, Mapping
from typing import IO, Any, get_args

import msgpack
import msgspec

from engine.commands import Command
from engine.events import Batch, Event

VERSION = 1

# A class's name is its tag on the wire, so renaming one is a format change.
_EVENTS: Mapping[str, type[Event]] = {kind.__name__: kind for kind in get_args(Event)}
_COMMANDS: Mapping[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}


class CodecError(ValueError):
    """The bytes are not a batch that this version can read."""


class _Envelope(msgspec.Struct):
    time: float
    step: int
    events: list[dict[str, Any]]


def _tagged(message: Event | Command) -> dict[str, Any]:
    return {"type": type(message).__name__, **msgspec.to_builtins(message, builtin_types=(bytes,))}


def encode_batch(batch: Batch) -> bytes:
    events = [_tagged(event) for event in batch.events]
    return bytes(msgpack.packb({"version": VERSION, "time": batch.time, "step": batch.step, "events": events}))


def decode_batch(payload: bytes) -> Batch:
    """Unknown fields and tags are passed over, so that one version can gain them."""
    try:
        fields = msgpack.unpackb(payload)
        version = fields["version"]
        if version == VERSION:
            envelope = msgspec.convert(fields, _Envelope)
            known = [event for event in envelope.events if event["type"] in _EVENTS]
            events = tuple(msgspec.convert(event, _EVENTS[event["type"]]) for event in known)
            return Batch(envelope.time, envelope.step, events)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise CodecError(f"Malformed event batch: {error!r}") from error
    raise CodecError(f"The events have format version {version!r}; this release reads version {VERSION}.")


def encode_command(command: Command) -> bytes:
    return bytes(msgpack.packb(_tagged(command)))


def read_commands(stream: IO[bytes]) -> Iterator[Command]:
    """Commands from an unbuffered pipe, until it closes."""
    for fields in msgpack.Unpacker(stream, read_size=1 << 16, max_buffer_size=1 << 30):
        yield msgspec.convert(fields, _COMMANDS[fields["type"]])
