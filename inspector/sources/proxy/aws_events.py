"""Reads AWS's binary event stream, in which Bedrock streams a reply. botocore's reader may not be installed."""

import json
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

# A frame's size, the size of its headers, and the checksum of those two. Another checksum ends the frame.
_PRELUDE = struct.Struct(">III")
_CHECKSUM_SIZE = 4
# A header is its name's length, its name, a type (7 for a string), and its value's length and value.
_IS_EVENT = re.compile(rb"\x0d:message-type\x07\x00\x05event")


def starts_frame(stream: bytes, at: int = 0) -> bool:
    if len(stream) < at + _PRELUDE.size:
        return False
    size, _, checksum = _PRELUDE.unpack_from(stream, at)
    return bool(size > _PRELUDE.size and checksum == zlib.crc32(stream[at : at + 8]))


def events_in(stream: bytes) -> Iterator[dict[str, Any]]:
    """Their payloads. One that was cut off is left out."""
    at = 0
    while starts_frame(stream, at):
        size, headers_size, _ = _PRELUDE.unpack_from(stream, at)
        if at + size > len(stream):
            return
        frame = stream[at + _PRELUDE.size : at + size - _CHECKSUM_SIZE]
        if _IS_EVENT.search(frame[:headers_size]):
            event = json.loads(frame[headers_size:])
            # Bedrock pads each event with `p`, to hide its length.
            yield {key: value for key, value in event.items() if key != "p"} if isinstance(event, dict) else event
        else:
            yield {"error": True}
        at += size
